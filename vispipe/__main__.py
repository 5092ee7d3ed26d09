from vispipe.cli.app import main

main()

"""The `vispipe` command, with no size kept. Real traffic would not send the same files again."""

from vispipe.cli.app import main
from vispipe.plan import planner

planner._KEPT_SIZES = 0  # a further worker imports this module too

if __name__ == "__main__":
    main()

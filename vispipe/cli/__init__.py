"""The command line, and the only user of typer and rich."""

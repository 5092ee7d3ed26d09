"""The command line, and the only user of typer and rich.

A command imports what it works with inside its function, so that `--help` needs no NumPy.
"""

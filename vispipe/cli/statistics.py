"""`vispipe stats`."""

import typer

app = typer.Typer()

"""`vispipe preview`."""

import typer

app = typer.Typer()

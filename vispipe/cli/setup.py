"""`vispipe doctor` and `vispipe schema`."""

import typer

app = typer.Typer()

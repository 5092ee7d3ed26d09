"""`vispipe golden`."""

import typer

app = typer.Typer(help="Pin a config's output on your images, and check it later.")

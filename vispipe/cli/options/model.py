"""The argument and the options that say which model a command runs."""

from typing import Annotated

import typer

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A checkpoint's folder or name or, with --config, an .onnx file or a module:function.",
    ),
]
TaskName = Annotated[
    str | None,
    typer.Option(
        "--task",
        metavar="TASK",
        help="What to ask of the model, such as embed, classify or detect: its own by default.",
    ),
]
Preprocessing = Annotated[
    str | None,
    typer.Option(
        "--config",
        metavar="CONFIG",
        help="A preset's name or a TOML file, in place of the model's own preprocessing.",
    ),
]
ModelDType = Annotated[
    str | None,
    typer.Option(help="The type that the model runs in, such as bf16: its own by default."),
]
Threshold = Annotated[
    float | None,
    typer.Option("--threshold", metavar="SCORE", help="The score that a box must pass: 0.5."),
]
Revision = Annotated[
    str | None,
    typer.Option(
        "--revision", metavar="NAME", help="A branch, tag or commit on the Hugging Face Hub."
    ),
]

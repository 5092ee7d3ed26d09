"""`vispipe run`."""

from typing import Annotated

import typer

from vispipe.cli.job_options import JobOptions, with_job_options
from vispipe.cli.options import ConfigOrModel, DType


@with_job_options
def run(
    config: ConfigOrModel,
    job: JobOptions,
    dtype: DType = None,
    max_shard_bytes: Annotated[int, typer.Option(min=1, help="The largest shard.")] = 256 << 20,
) -> None:
    """Process files into safetensors shards and a manifest.

    Exits with 0 if every input succeeded, 1 if some failed, and 2 if the job could not run.
    """
    from vispipe.cli.configs import load_standalone
    from vispipe.cli.job import run_job

    raise typer.Exit(run_job(job, load_standalone(config).with_dtype(dtype), max_shard_bytes))

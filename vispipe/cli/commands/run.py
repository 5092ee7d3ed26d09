"""`vispipe run`."""

from typing import Annotated

import typer

from vispipe.cli.options.common import ConfigOrModel, DType
from vispipe.cli.options.job import JobOptions, with_job_options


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
    from vispipe.cli.job import local_pipeline_options, report, run_job
    from vispipe.jobs.fingerprint import fingerprint
    from vispipe.jobs.outputs.tensors import Tensors
    from vispipe.jobs.workers import FromConfig

    source = FromConfig(load_standalone(config).with_dtype(dtype))
    output = Tensors(fingerprint(source.config), max_shard_bytes)
    with source.open(**local_pipeline_options(job)) as pipe:
        journal, input_set = run_job(job, pipe, source, output)
    raise typer.Exit(report(journal, input_set, job.as_json, f"{len(journal.shards):,} shard(s)"))

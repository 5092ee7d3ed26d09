"""`vispipe bench`."""

import itertools
import json
import time
from dataclasses import replace
from typing import Annotated

import typer

from vispipe.base.errors import ConfigError
from vispipe.cli import terminal
from vispipe.cli.options.common import ConfigOrModel, Device, DType, Json, Threads


def bench(
    config: ConfigOrModel,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INPUT]...", help="Files and folders; else a generated JPEG."),
    ] = None,
    device: Device = "auto",
    dtype: DType = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, max=1 << 20, help="Inputs in a batch: 64, or 4 clips.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1 << 20, help="Batches to time.")] = 10,
    per_stage: Annotated[
        bool, typer.Option("--per-stage", help="Run the stages unfused, to time each.")
    ] = False,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Time a config on one batch that is held in memory, after a warm-up."""
    from vispipe.base.files import read_file
    from vispipe.cli.configs import load_standalone
    from vispipe.decode import host
    from vispipe.decode.image.synthetic import synthetic_jpeg
    from vispipe.jobs.summary import Summary
    from vispipe.pipeline import Pipeline
    from vispipe.sources import search

    loaded = replace(load_standalone(config), fused=not per_stage)
    kind = loaded.input.kind
    batch_size = batch_size or loaded.input.batch_size
    if kind == "tensor" and not inputs:
        raise ConfigError(f"{config} works on tensors: name a .npy or .safetensors file to time")
    if kind == "video" and not inputs:
        raise ConfigError(f"{config} works on clips: name one to time")
    with Pipeline(loaded, device, dtype, threads=threads) as pipe:
        items: list[object] = []
        if inputs:
            for file in search.find(inputs, loaded.input.file_kind)[:batch_size]:
                pipe([file])  # a bad file fails here, by its name
                items.append(host.tensor(file) if kind == "tensor" else read_file(file))
        else:
            items.append(synthetic_jpeg())
        items = list(itertools.islice(itertools.cycle(items), batch_size))
        for batches in (3, repeats):  # the first round warms up
            summary = Summary(pipe.device)
            start = time.perf_counter()
            repeated = itertools.islice(itertools.cycle(items), batches * batch_size)
            for batch in pipe.map(repeated, batch_size, on_error="raise"):
                summary.add_timings(batch.timings)
                summary.succeeded += len(batch.indices)
            summary.elapsed = time.perf_counter() - start
    if as_json:
        print(json.dumps(summary.as_json()))
    else:
        terminal.show_timings(summary, terminal.stdout)

"""`vispipe run`."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from vispipe.backends.limits import Limits
from vispipe.base.errors import ConfigError, Error
from vispipe.cli import terminal
from vispipe.cli.options import ColumnName, ConfigName, Device, DType, Json, Threads
from vispipe.sources.patience import RETRIES, Patience, UnavailableError

if TYPE_CHECKING:
    from vispipe.jobs.journal import Journal, Mode

_RESUME = "the same command with --resume finishes the job"
_RETRY = "the same command begins the retry anew"
_INTERRUPTED = 130  # as shells report Ctrl-C

Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT...",
        help="Files, folders, patterns, archives, tables, URLs, or - for a list on stdin.",
    ),
]
Lists = Annotated[
    list[str] | None,
    typer.Option("--files-from", metavar="FILE", help="A list of inputs, one on each line."),
]
JobBatchSize = Annotated[
    int | None,
    typer.Option(min=1, help="Inputs in a batch: 64, 4 clips, or as the resumed job had."),
]


class OnError(StrEnum):
    SKIP = "skip"
    STOP = "stop"


def run(
    config: ConfigName,
    output: Annotated[str, typer.Option("--output", "-o", help="The folder or URL to write.")],
    inputs: Inputs = None,
    files_from: Lists = None,
    column: ColumnName = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="Columns or extensions to copy into the manifest."),
    ] = None,
    device: Device = "auto",
    dtype: DType = None,
    batch_size: JobBatchSize = None,
    on_error: Annotated[OnError, typer.Option(help="What a bad input does.")] = OnError.SKIP,
    retries: Annotated[
        int, typer.Option(min=0, help="More tries after a failure of the network or the machine.")
    ] = RETRIES,
    skip_unavailable: Annotated[
        bool,
        typer.Option("--skip-unavailable", help="If they fail too, record the input as failed."),
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Finish an earlier job.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier job.")] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Try a finished job's failed inputs again.")
    ] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Ray cluster's address, auto or local.")
    ] = None,
    max_shard_bytes: Annotated[int, typer.Option(min=1, help="The largest shard.")] = 256 << 20,
    max_scratch_bytes: Annotated[
        int, typer.Option(min=1, help="GPU memory for decoding and resizing.")
    ] = Limits.max_scratch_bytes,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Process files into safetensors shards and a manifest.

    Exits with 0 if every input succeeded, 1 if some failed, and 2 if the job could not run.
    """
    from vispipe.config.reader import load_standalone
    from vispipe.jobs import cluster, folders, layout
    from vispipe.jobs.journal import Journal, opened
    from vispipe.jobs.parts import JobSettings
    from vispipe.jobs.retry import Retry
    from vispipe.pipeline import Pipeline
    from vispipe.sources import containers, search
    from vispipe.sources.selection import Selection

    if overwrite and (resume or retry_failed):
        flag = "--resume" if resume else "--retry-failed"
        raise ConfigError(f"give {flag} or --overwrite, not both")
    if not inputs and not files_from:
        raise ConfigError("no input files: give an INPUT or --files-from")
    loaded, folder = load_standalone(config).with_dtype(dtype), folders.folder_at(output)
    with _explained(folder.name, _RETRY if retry_failed else _RESUME), ExitStack() as stack:
        own_device = "cpu" if ray else device  # with a cluster, this one only checks the config
        pipe = stack.enter_context(
            Pipeline(loaded, own_device, max_scratch_bytes=max_scratch_bytes, threads=threads)
        )
        kind = loaded.input.kind
        own = search.OutputFolder(folder.name, layout.is_own)
        files = search.find_any(inputs or (), kind, files_from or (), own)
        names = dict.fromkeys(name.strip() for text in keep or () for name in text.split(","))
        selection = Selection(search.SUFFIXES[kind], column, tuple(filter(None, names)))
        containers.check(files, selection)
        total = None if any(map(containers.is_container, files)) else len(files)
        actors = None
        if ray:
            actors = stack.enter_context(cluster.connect(ray, device.lower(), max_scratch_bytes))
        start = time.perf_counter()
        mode: Mode = "resume" if resume or retry_failed else "overwrite" if overwrite else "new"
        job = stack.enter_context(opened(folder, mode, Retry if retry_failed else Journal))
        parts = job.begin(loaded, files, selection, batch_size)
        stops = on_error is OnError.STOP and not retry_failed
        options = max_shard_bytes, stops, Patience(retries, skip_unavailable), selection
        settings = JobSettings(loaded, job.fingerprint, folder, job.batch_size, *options)
        with terminal.progress("Processing", total, job.summary.inputs) as update:
            job.on_progress = update
            is_through = (
                actors.run(job, settings, parts) if actors else job.run(pipe, settings, parts)
            )
        job.end(is_through or job.summary.inputs == total)
        job.summary.elapsed = time.perf_counter() - start
    _report(job, total, as_json)
    raise typer.Exit(1 if job.summary.failed else 0)


@contextmanager
def _explained(folder: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        terminal.say(f"interrupted; {remedy}", "yellow")
        raise typer.Exit(_INTERRUPTED) from None
    except UnavailableError as error:
        raise Error(
            f"{error}. The work is not complete: {remedy} once that is mended, "
            "and with --skip-unavailable too it records such inputs as failed and goes on"
        ) from None
    except MemoryError:  # not in an input or a batch, so no other batch size would help
        raise Error(f"out of memory; once more is free, {remedy}") from None
    except OSError as error:
        cause = error.strerror or error
        raise Error(f"cannot write to {folder}: {cause}; once it can be, {remedy}") from None


def _report(job: "Journal", total: int | None, as_json: bool) -> None:
    from vispipe.jobs.layout import MANIFEST
    from vispipe.sources import urls

    summary, manifest = job.summary, urls.join(job.folder.name, MANIFEST)
    terminal.show_failures(summary, f": see {manifest}")
    causes = dict(summary.causes.counts.most_common())
    if causes:
        terminal.stderr.print(terminal.table(("Cause", "Inputs"), causes.items(), numbers=1))
    if not job.is_complete:
        left = f", with {total - summary.inputs:,} inputs left" if total else ""
        terminal.say(f"stopped at the first failure{left}; --resume goes on after it")
    terminal.show_timings(summary, terminal.stderr)
    terminal.say(f"Wrote {manifest} and {len(job.shards):,} shard(s)")
    if as_json:
        own = {"output": job.folder.name, "shards": len(job.shards), "errors": causes}
        state = {"resumed": summary.resumed, "complete": job.is_complete}
        print(json.dumps(summary.as_json() | own | state))

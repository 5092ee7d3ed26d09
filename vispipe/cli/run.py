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
from vispipe.cli.options import ColumnName, ConfigOrModel, Device, DType, Json, Threads
from vispipe.sources.remote.retries import RETRIES, RetryPolicy, UnavailableError

if TYPE_CHECKING:
    from vispipe.jobs.journal import Journal, Mode
    from vispipe.sources.kinds import LeftOut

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
    config: ConfigOrModel,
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
    from vispipe.cli.configs import load_standalone
    from vispipe.jobs import cluster, journal
    from vispipe.jobs.fingerprint import fingerprint
    from vispipe.jobs.parts import JobSettings
    from vispipe.jobs.runs import Run
    from vispipe.jobs.storage import folders, layout
    from vispipe.pipeline import Pipeline
    from vispipe.sources import containers, kinds, search
    from vispipe.sources.selection import Selection

    if overwrite and (resume or retry_failed):
        flag = "--resume" if resume else "--retry-failed"
        raise ConfigError(f"give {flag} or --overwrite, not both")
    if not inputs and not files_from:
        raise ConfigError("no input files: give an INPUT or --files-from")
    loaded = load_standalone(config).with_dtype(dtype)
    folder = folders.folder_at(output)
    mode: Mode = "new"
    if retry_failed:
        mode = "retry"
    elif resume:
        mode = "resume"
    elif overwrite:
        mode = "overwrite"
    with _explained(folder.name, _RETRY if retry_failed else _RESUME), ExitStack() as stack:
        local_device = "cpu" if ray else device  # with a cluster, this one only checks the config
        pipe = stack.enter_context(
            Pipeline(loaded, local_device, max_scratch_bytes=max_scratch_bytes, threads=threads)
        )
        kind = loaded.input.kind
        left_out = kinds.LeftOut()
        earlier = journal.earlier_job(folder, mode) if resume or retry_failed else None
        version = earlier.search_version if earlier else kinds.SEARCH_VERSION
        output_folder = search.OutputFolder(folder.place, layout.is_own)
        files = search.find_any(
            inputs or (), kind, files_from or (), output_folder, left_out, version
        )
        names = dict.fromkeys(name.strip() for text in keep or () for name in text.split(","))
        kept = tuple(filter(None, names))
        selection = Selection(kinds.file_kind(kind, version), column, kept, left_out)
        containers.check(files, selection)
        total = None if any(map(containers.is_container, files)) else len(files)
        actors = None
        if ray:
            actors = stack.enter_context(cluster.connect(ray, device.lower(), max_scratch_bytes))
        if batch_size is None and earlier:
            batch_size = earlier.batch_size
        start = time.perf_counter()
        settings = JobSettings(
            config=loaded,
            fingerprint=fingerprint(loaded),
            folder=folder,
            batch_size=batch_size or loaded.input.batch_size,
            max_shard_bytes=max_shard_bytes,
            stop_at_error=on_error is OnError.STOP and not retry_failed,
            retry_policy=RetryPolicy(retries, skip_unavailable),
            selection=selection,
            search_version=version,
        )
        manifest = stack.enter_context(journal.locked(folder))
        with terminal.progress("Processing", total) as update:
            job = Run(settings, manifest, files, pipe, actors, update).do(mode)
        job.summary.elapsed = time.perf_counter() - start
    _report(job, left_out, total, as_json)
    raise typer.Exit(1 if job.summary.failed else 0)


@contextmanager
def _explained(folder: str, remedy: str) -> Iterator[None]:
    """Turn what stops a whole job into a message that says how to go on."""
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


def _report(job: "Journal", left_out: "LeftOut", total: int | None, as_json: bool) -> None:
    from vispipe.jobs.storage.layout import MANIFEST
    from vispipe.sources import kinds
    from vispipe.sources.remote import urls

    summary = job.summary
    manifest = urls.join(job.folder.name, MANIFEST)
    terminal.show_failures(summary, f": see {manifest}")
    causes = dict(summary.causes.counts.most_common())
    if causes:
        terminal.stderr.print(terminal.table(("Cause", "Inputs"), causes.items(), numbers=1))
    if not job.is_through:
        left = f", with {total - summary.inputs:,} inputs left" if total else ""
        terminal.say(f"stopped at the first failure{left}; --resume goes on after it")
    elif not job.is_complete:
        terminal.say(
            f"The job is not complete, since {len(job.out_of_reach):,} archive(s) or table(s) "
            "cannot be opened: --resume reads them once they can, and with --skip-unavailable "
            "too it does without them",
            "yellow",
        )
    terminal.show_timings(summary, terminal.stderr)
    if left_out:
        terminal.say(left_out.sentence())
        if job.settings.search_version < kinds.SEARCH_VERSION:
            terminal.say("An earlier release began this job; a new one knows more kinds of file")
    terminal.say(f"Wrote {manifest} and {len(job.shards):,} shard(s)")
    if as_json:
        written = {"output": job.folder.name, "shards": len(job.shards), "errors": causes}
        state = {"resumed": summary.resumed, "complete": job.is_complete}
        print(json.dumps(summary.as_json() | written | state | left_out.as_json()))

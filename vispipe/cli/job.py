"""The body of every command that runs a job: from its options to its report."""

import gc
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import typer

from vispipe.base.errors import ConfigError, Error
from vispipe.cli import terminal
from vispipe.cli.options.job import JobOptions, OnError
from vispipe.jobs import cluster, journal
from vispipe.jobs.fingerprint import fingerprint
from vispipe.jobs.journal import Journal
from vispipe.jobs.outputs.interface import Output
from vispipe.jobs.parts import JobSettings
from vispipe.jobs.rerun import models
from vispipe.jobs.runs import Run
from vispipe.jobs.storage import folders, layout
from vispipe.jobs.workers import PipelineSource
from vispipe.models.guard import ModelError
from vispipe.pipeline import Pipeline, plan_of
from vispipe.sources import kinds, search
from vispipe.sources.reading import InputSet
from vispipe.sources.remote import urls
from vispipe.sources.remote.retries import RetryPolicy, UnavailableError

_RESUME = "the same command with --resume finishes the job"
_RETRY = "the same command begins the retry anew"
_INTERRUPTED = 130  # as shells report Ctrl-C


def check_before_model(options: JobOptions) -> None:
    """Raise ConfigError if a package is missing, or if the folder forbids a job with any model."""
    if options.ray:
        cluster.require(options.device.lower())
    for name in options.inputs or ():
        if urls.is_url(file := urls.outer_file(urls.localized(name))):
            urls.require(file)
    folder = folders.folder_at(options.output)
    with _explained(folder.name, _RESUME):
        earlier = journal.earlier_job(folder, options.mode, options.request().shard)
    if earlier and (reason := models.other_command(earlier.model, has_model=True)):
        raise ConfigError(f"cannot resume {folder.name}: {reason}; --overwrite replaces it")


def local_pipeline_options(options: JobOptions) -> dict[str, Any]:
    """Return the device and limits of this process's pipeline. With a cluster, it only checks."""
    return {"device": "cpu" if options.ray else options.device, **options.limits}


def run_job(
    options: JobOptions, pipe: Pipeline, source: PipelineSource, output: Output
) -> tuple[Journal, InputSet]:
    """Run a job on a pipeline or, on a cluster, on those that the `source` gives."""
    config = plan_of(pipe).config
    request = options.request()
    folder = folders.folder_at(options.output)
    remedy = _RETRY if options.retry_failed else _RESUME
    with _explained(folder.name, remedy), ExitStack() as stack:
        earlier = None
        if options.mode in ("resume", "retry"):
            earlier = journal.earlier_job(folder, options.mode, request.shard)
        input_set = request.find(
            config.input.file_kind,
            search.OutputFolder(folder.location, layout.path_of),
            earlier.search_version if earlier else kinds.SEARCH_VERSION,
            earlier.division if earlier else None,
        )
        actors = None
        if options.ray:
            connection = cluster.connect(options.ray, options.device.lower(), options.limits)
            actors = stack.enter_context(connection)
        start = time.perf_counter()
        settings = JobSettings(
            config=config,
            fingerprint=fingerprint(config),
            folder=folder,
            batch_size=options.batch_size or (earlier or config.input).batch_size,
            source=source,
            output=output,
            stop_at_error=options.on_error is OnError.STOP and not options.retry_failed,
            retry_policy=RetryPolicy(options.retries, options.skip_unavailable),
            selection=input_set.selection,
            division=input_set.division,
        )
        manifest = stack.enter_context(journal.locked(folder))
        # The collector would stop all threads to walk a model's libraries, again and again.
        gc.freeze()
        stack.callback(gc.unfreeze)
        with terminal.progress("Processing", input_set.total) as update:
            job = Run(settings, manifest, input_set.files, pipe, actors, update).do(options.mode)
        job.summary.elapsed = time.perf_counter() - start
    return job, input_set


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
    except ModelError as error:
        raise Error(
            f"{error}. What was done before is kept, and if the model stays as it is, {remedy}"
        ) from None
    except MemoryError:  # not in an input or a batch, so no other batch size would help
        raise Error(f"out of memory; once more is free, {remedy}") from None
    except OSError as error:
        cause = error.strerror or error
        raise Error(f"cannot write to {folder}: {cause}; once it can be, {remedy}") from None


def report(
    job: Journal,
    input_set: InputSet,
    as_json: bool,
    written: str,
    details: Mapping[str, object] = {},
) -> int:
    """Report on a job that has `written` something, and return its exit code."""
    summary = job.summary
    left_out = input_set.left_out
    total = input_set.total
    manifest = job.folder.shown(layout.MANIFEST)
    terminal.show_failures(summary, f": see {manifest}")
    causes = dict(summary.causes.counts.most_common())
    if causes:
        terminal.stderr.print(terminal.table(("Cause", "Inputs"), causes.items(), numbers=1))
    if not job.is_through:
        left = f", with {total - summary.inputs:,} inputs left" if total else ""
        terminal.say(f"stopped at the first failure{left}; --resume goes on after it")
    elif not job.is_complete:
        terminal.say(
            f"The job is not complete, since {len(job.out_of_reach):,} archive(s), table(s) or "
            "document(s) cannot be opened: --resume reads them once they can, and with "
            "--skip-unavailable too it does without them",
            "yellow",
        )
    terminal.show_timings(summary, terminal.stderr)
    if left_out:
        terminal.say(left_out.sentence())
        if input_set.selection.version == 1:
            terminal.say("An earlier release began this job; a new one knows more kinds of file")
    terminal.say(f"Wrote {manifest} and {written}")
    if as_json:
        stored = {"output": job.folder.name, "shards": len(job.shards), "errors": causes}
        state = {"resumed": summary.resumed, "complete": job.is_complete}
        print(json.dumps(summary.as_json() | stored | state | left_out.as_json() | dict(details)))
    return 1 if summary.failed else 0

"""`vispipe infer`."""

import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from vispipe.base.errors import ConfigError, quoted
from vispipe.base.redaction import redacted
from vispipe.cli import terminal
from vispipe.cli.options.job import JobOptions, with_job_options
from vispipe.cli.options.model import (
    ModelDType,
    ModelName,
    Preprocessing,
    Revision,
    TaskName,
    Threshold,
)

if TYPE_CHECKING:
    from vispipe.jobs.accuracy import Accuracy

_LABELS_SHOWN = 10
_CLASSIFY = "classify"


@with_job_options
def infer(
    model: ModelName,
    job: JobOptions,
    task: TaskName = None,
    config: Preprocessing = None,
    dtype: ModelDType = None,
    threshold: Threshold = None,
    revision: Revision = None,
    label: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Keep these true labels, and report the accuracy."),
    ] = None,
) -> None:
    """Put files through a model, and store its answers as Parquet.

    Exits with 0 if every input succeeded, 1 if some failed, and 2 if the job could not run.
    """
    _require_pyarrow()
    from vispipe.cli.job import check_before_model, local_pipeline_options, report, run_job
    from vispipe.jobs.accuracy import TrueLabels
    from vispipe.jobs.fingerprint import fingerprint
    from vispipe.jobs.outputs.columns import empty_types
    from vispipe.jobs.outputs.results import Results
    from vispipe.jobs.storage import layout
    from vispipe.jobs.workers import FromModel
    from vispipe.models.spec import ModelSpec, open_model

    if label is not None:
        label = label.strip()
        if not label or "," in label:
            raise ConfigError(f"--label takes the name of one column, not {quoted(label)}")
        _check_classifies(task or _CLASSIFY)
        job = replace(job, keep=[*(job.keep or ()), label])
    check_before_model(job)  # a model may take minutes to download
    overrides = {"class_numbers": True} if label else {}
    spec = ModelSpec(model, task, config, dtype, threshold, revision, overrides, is_guarded=True)
    with ExitStack() as stack:
        # A model may print, and stdout is for --json.
        stack.enter_context(redirect_stdout(sys.stderr))
        opened = open_model(spec, **local_pipeline_options(job))
        pipe = stack.enter_context(opened.pipeline)
        if label:
            _check_classifies(opened.task)
        stored = layout.StoredModel(
            name=redacted(model),
            fingerprint=opened.fingerprint,
            task=opened.task,
            dtype=opened.dtype,
            threshold=opened.threshold,
            label=label,
        )
        preprocessing = fingerprint(opened.config)
        source = FromModel(spec, opened.fingerprint, preprocessing)
        output = Results(preprocessing, stored, empty_types(job.request().keep, job.has_frames))
        journal, input_set = run_job(job, pipe, source, output)
    accuracy = None
    if label:
        labels = TrueLabels(label, opened.classes, input_set.files, input_set.selection.client)
        accuracy = labels.accuracy(journal.folder, journal.shards)
    results = journal.folder.shown(layout.RESULTS)
    details: dict[str, object] = {"results": results, "model": stored.name, "task": stored.task}
    if accuracy:
        details["accuracy"] = accuracy.as_json(_LABELS_SHOWN)
    written = f"{journal.summary.succeeded:,} row(s) to {results}"
    code = report(journal, input_set, job.as_json, written, details)
    if accuracy:
        _show(accuracy)
    raise typer.Exit(code)


def _require_pyarrow() -> None:
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise ConfigError(
            "infer writes Parquet, so it needs pyarrow; install vispipe's extra [parquet]"
        ) from None


def _check_classifies(task: str | None) -> None:
    if task != _CLASSIFY:
        actual = "no --task is given" if task is None else f"the task is {quoted(task)}"
        raise ConfigError(f"--label is for the task {_CLASSIFY!r}, but {actual}; use --keep")


def _show(accuracy: "Accuracy") -> None:
    if accuracy.matched:
        terminal.say(
            f"Accuracy: top-1 {accuracy.share(accuracy.top1):.2%} and "
            f"top-5 {accuracy.share(accuracy.top5):.2%}, of {accuracy.matched:,} input(s)"
        )
    else:
        terminal.say("There is no accuracy, since no label is one of the model's classes", "yellow")
    if accuracy.by_number:
        terminal.say(
            f"{accuracy.by_number:,} label(s) are bare numbers, and were taken as the model's own: "
            "the accuracy holds only if the data set numbers its classes as the model does",
            "yellow",
        )
    if accuracy.unmatched:
        commonest = accuracy.unmatched_labels.most_common(_LABELS_SHOWN)
        shown = ", ".join(f"{quoted(text)} ({count:,})" for text, count in commonest)
        more = ", ..." if len(accuracy.unmatched_labels) > _LABELS_SHOWN else ""
        terminal.say(
            f"{accuracy.unmatched:,} input(s) are not counted, since their labels match no class "
            f"of the model: {shown}{more}",
            "yellow",
        )
    if accuracy.unlabelled:
        terminal.say(f"{accuracy.unlabelled:,} input(s) have no label, and are not counted")

"""A pipeline as the server runs it: warm, with its results on the host and a form for them."""

import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from vispipe.base.dtypes import F32
from vispipe.base.errors import ConfigError, Error, InputError
from vispipe.decode.image.synthetic import synthetic_jpeg
from vispipe.models.libraries import cause_of, failing_as
from vispipe.models.origins import ORIGINS, Origin
from vispipe.models.tasks import classify
from vispipe.models.tasks.options import Options
from vispipe.pipeline import Pipeline, plan_of
from vispipe.runtime.batch import Batch, result_of
from vispipe.server import replies
from vispipe.server.replies import FORMS, GENERAL, Answer, Form, Range

_log = logging.getLogger("vispipe")


class _Download:
    """The last function of the pipeline. It brings a whole batch to the host at once."""

    def __init__(self) -> None:
        # The outputs in which the test image had several entries, as for its tiles or patches.
        self._by_piece: set[str] = set()
        self.on_batch: Callable[[int], None] | None = None  # takes the size, after the warm-up

    def __call__(self, batch: Batch) -> list[Answer]:
        count = len(batch.indices)
        if self.on_batch:
            self.on_batch(count)
        images: list[dict[str, Any]] = [{} for _ in range(count)]
        size = 0
        checked = set()
        for name, output in batch.items():
            if not _is_text(output):
                output = result_of(batch, name).numpy()
            if isinstance(output, np.ndarray):
                output = output.copy()  # a model may write its next batch to the same buffer
            size += _size(output)
            is_vectors = isinstance(output, np.ndarray) and (output.dtype, output.ndim) == (F32, 2)
            if is_vectors and np.isfinite(output).all():
                checked.add(name)
            # An output of the batch as a whole has no splits, and its request has run alone.
            spans = batch.splits.get(name) or [(0, len(output))] * count
            if len(output) != count and not self.on_batch:
                self._by_piece.add(name)
            is_by_piece = name in self._by_piece
            for outputs, (start, stop) in zip(images, spans, strict=True):
                is_listed = is_by_piece or stop - start != 1
                outputs[name] = output[start:stop] if is_listed else output[start]
        return [Answer(outputs, size // count, checked) for outputs in images]


def _is_text(output: Any) -> bool:
    """Return whether an output is lists of labels, in which it is slow to look for arrays."""
    while isinstance(output, list) and output:
        output = output[0]
    return isinstance(output, str)


def _size(output: Any) -> int:
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list):
        return len(output) if _is_text(output) else sum(map(_size, output))
    return output.size if isinstance(output, np.ndarray) else 1


class Model:
    """Making one warms it up, and raises a `vispipe.Error` if it cannot answer.

    With no `origin`, the names of its outputs tell its task. A request gets the `defaults` for what
    it does not ask, and else the options that the pipeline was made with.
    """

    def __init__(
        self, pipeline: Pipeline, origin: Origin | None, defaults: Options | None = None
    ) -> None:
        self.plan = plan_of(pipeline)
        kind = self.plan.config.input.kind
        if kind != "image":
            raise ConfigError(f'the server takes images, but the config has kind = "{kind}"')
        if self.plan.passed:
            raise ConfigError(f"no request can give the tensor {next(iter(self.plan.passed))!r}")
        self.is_checkpoint = pipeline in ORIGINS
        self.name = origin.name if origin else "model"
        self.form = FORMS.get(origin.task or "", GENERAL) if origin else GENERAL
        self.range = _range_of(origin, defaults)
        self.embeds = self.form is FORMS["embed"]
        self.seconds_alone = 0.0  # for one image, once it is warm
        self.download = _Download()
        self.pipeline = pipeline.then(self.download)
        try:
            with failing_as("the model fails on a test image"):
                if (answer := self._warm_up()) is not None:
                    self._learn(answer, origin)
        except BaseException:
            self.pipeline.close()
            raise

    def _warm_up(self) -> Answer | None:
        """Run a test image on the threads that will serve, and return its answer if it has one."""
        self.pipeline.warmup()
        file = synthetic_jpeg()
        try:
            self.pipeline.submit(file).exception()  # `result` would run it on this thread
            start = time.perf_counter()
            future = self.pipeline.submit(file)
            future.exception()
            self.seconds_alone = time.perf_counter() - start
            return answer_of(future.result())
        except Exception as error:
            # Where the shapes follow the image's, a model may rightly refuse this one's.
            collation = self.plan.collation
            if collation.size and not collation.piece and not isinstance(error, InputError):
                raise
            _log.warning("the model is not warmed up, as a test image fails: %s", cause_of(error))
            return None

    def _learn(self, answer: Answer, origin: Origin | None) -> None:
        """Find what the outputs of a test image can answer, and check that they make a reply."""
        fitting = [form for form in FORMS.values() if self._fits(form, answer)]
        self.embeds |= FORMS["embed"] in fitting
        if origin is None:
            self.form = next((x for x in fitting if x.outputs == answer.outputs.keys()), GENERAL)
        elif origin.task == "classify":
            class_count = origin.class_count or len(answer.outputs["labels"])
            activation = classify.activation_name(origin.problem_type, class_count)
            self.range = self.range._replace(activation=activation)
        replies.to_json(self.form.reply(answer, self.form.parameters(), self.range))

    def _fits(self, form: Form, answer: Answer) -> bool:
        try:
            form.reply(answer, form.parameters(), self.range)
        except (Error, LookupError, TypeError, ValueError):
            return False
        return True


def answer_of(result: Batch) -> Answer:
    answer: Answer = result["output"][0]
    return answer


def _range_of(origin: Origin | None, defaults: Options | None) -> Range:
    if origin is None:
        return Range()
    made_with = origin.options
    defaults = defaults or made_with
    return Range(defaults.top_k, made_with.top_k, defaults.threshold, made_with.threshold)

"""`vispipe.load`: a pipeline with a checkpoint's own preprocessing, and its model attached."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any, Literal, NamedTuple

from vispipe import importers
from vispipe.backends.limits import Limits
from vispipe.base import dtypes
from vispipe.base.dtypes import DType
from vispipe.base.errors import ConfigError, unknown
from vispipe.base.schema import located
from vispipe.config.model import Config
from vispipe.importers import files, live
from vispipe.inputs.items import PATHS
from vispipe.models import huggingface, timm, trial
from vispipe.models.guard import Guarded
from vispipe.models.libraries import failing_as, quietly, require
from vispipe.models.network import Network, is_of_timm
from vispipe.models.origins import ORIGINS, Origin
from vispipe.models.tasks import table
from vispipe.models.tasks.options import Options
from vispipe.models.tasks.table import Task
from vispipe.pipeline import Pipeline, plan_of

_log = logging.getLogger("vispipe")
_FLOATS = ("f32", "bf16", "f16", "f64")


def load(
    source: Any,
    task: str | None = None,
    device: str = "auto",
    dtype: Any = None,
    *,
    top_k: int | None = None,
    threshold: float | None = None,
    processor: Any = None,
    revision: str | None = None,
    input: Mapping[str, Any] | None = None,
    **limits: Any,
) -> Pipeline:
    """Return a pipeline that gives a model's answers. It never runs a checkpoint's code.

    `source` is a name on the Hugging Face Hub, a folder, or a live model of transformers or timm,
    which is left as it is. `task` follows from the model's class unless it is given:

    - "embed" gives `embedding`.
    - "classify" gives the `top_k` best `labels` and `scores`, by default 5.
    - "detect" gives the `boxes`, `labels` and `scores` above `threshold`, by default 0.5.
    - "segment" gives `segmentation`, and "depth" gives `depth`, as a map of each image's size.

    `dtype` is the type that the model runs in, by default its own. `processor` takes the place of
    the checkpoint's preprocessing, and is any source of `Pipeline.from_pretrained`. `revision` and
    `input` are as they are there, and the other keywords are a Pipeline's limits.
    """
    options = partial(table.options_for, given={"top_k": top_k, "threshold": threshold})
    return attach(source, task, device, dtype, options, limits, revision, processor, input).pipeline


class Attached(NamedTuple):
    """What `load` gives, and the parts that it was made of."""

    pipeline: Pipeline
    network: Network
    task: Task
    options: Options


def attach(
    source: Any,
    task_name: str | None,
    device: str,
    dtype: Any,
    options_for: Callable[[Task], Options],
    limits: Mapping[str, Any],
    revision: str | None = None,
    processor: Any = None,
    input: Mapping[str, Any] | None = None,
    config: Config | None = None,
    is_guarded: bool = False,
) -> Attached:
    """Work as `load` does. A `config` takes the place of the checkpoint's preprocessing."""
    wanted = None if task_name is None else table.named(task_name)
    float_type = _float_type(dtype)
    check_limits(limits)
    with located(importers.name_of(source)):
        device = _device(str(device).lower())
        model = _identified(source, wanted, float_type, revision)
        options = options_for(model.task)
        if config is not None and not model.task.takes_config:
            raise ConfigError(
                f"the task {model.task.name!r} takes no --config; for other geometry, "
                "write a function that calls `maps_to_source`"
            )
        if config is None and processor is None and not model.preprocessing:
            raise ConfigError(
                "this model does not say which checkpoint it is from, so give its image "
                "processor as `processor`"
            )
    if config is None:
        config = _imported(model, processor, revision, input)
    with located(importers.name_of(source)):
        config = model.task.amended(config)
        with failing_as("it cannot be loaded"):
            network = model.network()
        config = config.with_dtype(network.dtype)
        function = model.task.function(network, config, options)
        # This also moves the model to its device.
        if (batch := trial.batch_of(config, device)) is not None:
            with quietly(), failing_as("it fails on a test image"):
                function(batch)
    with Pipeline(config, device, **limits) as preprocessing:
        pipeline = preprocessing.then(Guarded(function) if is_guarded else function)
    settings = getattr(network.module, "config", None)
    ORIGINS[pipeline] = Origin(
        importers.name_of(source),
        model.task.name,
        options,
        getattr(settings, "problem_type", None),
        len(network.classes.names),
    )
    return Attached(pipeline, network, model.task, options)


def check_limits(limits: Mapping[str, Any]) -> None:
    names = asdict(Limits())
    for name in limits:
        if name not in names:
            raise unknown("keyword", name, names)
    Limits(**limits)


def resolved(device: str) -> str:
    """Return the device that a Pipeline takes for a name, such as "cuda:0" for "auto"."""
    with Pipeline({"stages": []}, device) as pipe:
        return pipe.device


class _Model(NamedTuple):
    """A model that has been identified. Its weights may yet have to be read."""

    task: Task
    network: Callable[[], Network]
    preprocessing: Any  # a source for `Pipeline.from_pretrained`; empty if none is known
    is_of_transformers: bool


def _identified(
    source: Any, wanted: Task | None, dtype: DType | None, revision: str | None
) -> _Model:
    if live.is_a(source, "PreTrainedModel"):
        task = huggingface.task_of_live(source, wanted)
        network = partial(huggingface.from_live, source, task, dtype)
        return _Model(task, network, source.name_or_path, True)
    if is_of_timm(source):
        task = timm.task_of(source, wanted)
        return _Model(task, partial(timm.network_of, source, task, dtype), source, False)
    if not isinstance(source, PATHS):
        raise ConfigError(
            "expected a name, a folder, or a model of transformers or timm; "
            "attach any other model with `Pipeline.then`"
        )
    name = os.fspath(source)
    with quietly():
        settings = files.model_settings(name, revision)
    if "model_type" in settings:
        task = huggingface.task_of_checkpoint(settings, wanted)
        network = partial(huggingface.from_checkpoint, name, settings, task, dtype, revision)
        return _Model(task, network, name, True)
    if "architecture" not in settings:
        raise ConfigError("its config.json is not that of a model of transformers or timm")
    module = timm.load(name, settings, revision)
    task = timm.task_of(module, wanted)
    return _Model(task, partial(timm.network_of, module, task, dtype, settings), module, False)


def _imported(
    model: _Model, processor: Any, revision: str | None, input: Mapping[str, Any] | None
) -> Config:
    """Return the config that equals a model's preprocessing, as its installed library does it."""
    source = model.preprocessing if processor is None else processor
    if processor is not None or not isinstance(source, PATHS):
        revision = None
    keys = importers.with_input({"input": model.task.input}, {} if input is None else input)
    backend: Literal["torchvision", "pil"] = "torchvision"
    with quietly():
        if model.is_of_transformers and isinstance(source, PATHS):
            with located(os.fspath(source)):
                backend = huggingface.default_backend(os.fspath(source), revision)
        pipe = Pipeline.from_pretrained(
            source, "cpu", backend=backend, revision=revision, input=keys["input"]
        )
    with pipe:
        return plan_of(pipe).config


def _float_type(given: Any) -> DType | None:
    if given is None:
        return None
    dtype = dtypes.named(given)
    if dtypes.NAMES[dtype] not in _FLOATS:
        raise ConfigError(f"a model runs in {', '.join(_FLOATS)}, not in {dtypes.NAMES[dtype]}")
    return dtype


def _device(device: str) -> str:
    """Return the device for a pipeline, which must be one that torch can use too."""
    torch = require("torch")
    if device == "auto" and not torch.cuda.is_available():
        return "cpu"
    # A wrong device is refused here, before any weights are read.
    if resolved(device) == "cpu" and device == "auto":
        _log.warning("torch has a GPU that vispipe cannot use, so the model runs on the CPU")
    return device

"""A command line's MODEL and its options, and the function that opens it on a device."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vispipe.base import dtypes
from vispipe.base.errors import ConfigError, DeviceError, quoted
from vispipe.base.schema import located
from vispipe.config import reader as configs
from vispipe.config.model import Config
from vispipe.inputs import arrays
from vispipe.models import loading, onnx, trial, user_functions
from vispipe.models.classes import Classes
from vispipe.models.fingerprint import Digest
from vispipe.models.guard import Guarded
from vispipe.models.libraries import failing_as
from vispipe.models.tasks import table
from vispipe.models.tasks.options import Options
from vispipe.models.tasks.table import Task
from vispipe.pipeline import Pipeline, plan_of
from vispipe.runtime.batch import Batch
from vispipe.runtime.then.step import Function

_log = logging.getLogger("vispipe")
# These keys of a config.json say where and how it was saved, and not what the model computes.
_PROVENANCE = ("_name_or_path", "transformers_version")


@dataclass(frozen=True)
class ModelSpec:
    """What a user has asked for. It is small and pickles, so that each worker can open it.

    `model` is what `load` takes or, with a `config`, an .onnx file or a `module:function`.
    `config` is a preset's name or a file. Relative paths and modules are found from `folder`.
    `overrides` are the `Options` that a command needs for itself, if the task reads them.
    """

    model: str
    task: str | None = None
    config: str | None = None
    dtype: str | None = None
    threshold: float | None = None
    revision: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    is_guarded: bool = False  # whether its function is `Guarded`, as a job needs
    folder: str = field(default_factory=os.getcwd)

    def options_for(self, task: Task | None) -> Options:
        return table.options_for(task, {"threshold": self.threshold}, self.overrides)


class OpenModel(NamedTuple):
    """A model on a device. Close its pipeline when it has done."""

    pipeline: Pipeline
    name: str
    task: str | None  # None if the outputs are a graph's or a function's own
    classes: Classes
    # Of the weights, the task and its options. With the config's, it tells all models apart.
    fingerprint: str
    threshold: float | None = None  # if the task has one

    @property
    def dtype(self) -> str:
        """The name of the type that the model takes."""
        return dtypes.NAMES[dtypes.parse(self.config.output.dtype)]

    @property
    def config(self) -> Config:
        """The preprocessing, in the type that the model takes."""
        return plan_of(self.pipeline).config


def open_model(spec: ModelSpec, device: str = "auto", **limits: Any) -> OpenModel:
    """Open a model, with a Pipeline's limits. Every failure is a `vispipe.Error`."""
    device = str(device).lower()
    config = None
    if spec.config is not None:
        config = configs.load_standalone(_located_in(spec.config, spec.folder))
    is_folder = os.path.isdir(os.path.join(spec.folder, spec.model))
    is_graph = spec.model.lower().endswith(".onnx") and not is_folder
    is_function = user_functions.NAME.fullmatch(spec.model) and not is_folder
    if is_graph or is_function:
        return _graph_or_function(spec, is_graph, config, device, limits)
    return _checkpoint(spec, config, device, limits)


def _graph_or_function(
    spec: ModelSpec, is_graph: bool, config: Config | None, device: str, limits: Mapping[str, Any]
) -> OpenModel:
    with located(spec.model):
        if config is None:
            raise ConfigError("it has no preprocessing of its own, so give that with --config")
        if spec.revision is not None:
            raise ConfigError("--revision is for a model on the Hugging Face Hub")
        task = None if spec.task is None else table.named(spec.task)
        if task and not task.of_array:
            raise ConfigError(f"the task {task.name!r} is only for a model of transformers")
        options = spec.options_for(task)
        loading.check_limits(limits)
        digest = _digest_of_task(task, options)
        function: Function
        if is_graph:
            function = graph = _graph(spec, config, device)
            config = graph.config
            device = graph.device
            with failing_as("it cannot be read"):
                for file in graph.files():
                    digest.add_file(file)
        else:
            function, source_digest = user_functions.find(spec.model, spec.folder)
            config = config.with_dtype(spec.dtype)
            digest.add_json(source_digest)
        if task:
            function = _WithTask(function, task.name, options)
        # A graph may rightly refuse some shapes, and a user's function may have side effects.
        if is_graph and (batch := trial.batch_of_fixed_shape(config, device)) is not None:
            function(batch)
    with Pipeline(config, device, **limits) as preprocessing:
        pipeline = preprocessing.then(Guarded(function) if spec.is_guarded else function)
    return OpenModel(pipeline, spec.model, spec.task, Classes(), digest.text())


def _checkpoint(
    spec: ModelSpec, config: Config | None, device: str, limits: Mapping[str, Any]
) -> OpenModel:
    source = _located_in(spec.model, spec.folder)
    pipeline, network, task, options = loading.attach(
        source,
        spec.task,
        device,
        spec.dtype,
        spec.options_for,
        limits,
        spec.revision,
        config=config,
        is_guarded=spec.is_guarded,
    )
    digest = _digest_of_task(task, options)
    digest.add_json({k: value for k, value in network.settings.items() if k not in _PROVENANCE})
    digest.add_weights(network.module)
    threshold = options.threshold if "threshold" in task.options else None
    return OpenModel(pipeline, spec.model, task.name, network.classes, digest.text(), threshold)


def _graph(spec: ModelSpec, config: Config, device: str) -> onnx.Graph:
    path = Path(spec.folder, spec.model)
    chosen = "cpu" if device == "auto" and not onnx.has_cuda() else loading.resolved(device)
    try:
        graph = onnx.Graph(path, config, chosen)
    except DeviceError as error:
        if device != "auto":
            raise
        _log.warning("running on the CPU: %s", error)
        graph = onnx.Graph(path, config, "cpu")
    taken = graph.config.output.dtype
    if spec.dtype is not None and dtypes.named(spec.dtype) != dtypes.parse(taken):
        raise ConfigError(f"the graph takes {taken}, which --dtype cannot change")
    return graph


@dataclass(frozen=True)
class _WithTask:
    """A function whose one array, of logits or vectors, becomes a task's outputs."""

    function: Function
    task_name: str
    options: Options

    def __call__(self, batch: Batch) -> dict[str, Any]:
        task = table.TASKS[self.task_name]
        assert task.of_array
        output = self.function(batch)
        if isinstance(output, Mapping):
            names = [*output] if len(output) == 1 else [x for x in task.array_names if x in output]
            if not names:
                raise ConfigError(
                    f"to {task.name}, the model must give one output, or one that is named "
                    f"{' or '.join(task.array_names)}; it gives {quoted(list(output))}"
                )
            output = output[names[0]]
        if not (arrays.is_array(output) and len(getattr(output, "shape", ())) > 0):
            raise ConfigError(f"to {task.name}, the model must give an array, not {quoted(output)}")
        return task.of_array(self.options, output)


def _located_in(name: str, folder: str) -> str:
    """Return a name as a path that holds in this process, if it is that of a file in a folder."""
    path = os.path.join(folder, name)
    return path if folder != os.getcwd() and os.path.exists(path) else name


def _digest_of_task(task: Task | None, options: Options) -> Digest:
    """Options at their defaults are left out, so that a new one changes no fingerprint."""
    defaults = vars(Options())
    changed = {name: value for name, value in vars(options).items() if value != defaults[name]}
    digest = Digest()
    digest.add_json([task and task.name, changed])
    return digest

"""The table of tasks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from vispipe.base.errors import ConfigError, unknown
from vispipe.config.model import Config
from vispipe.models.network import Network
from vispipe.models.tasks import classify, detect, embed, maps
from vispipe.models.tasks.options import Options
from vispipe.runtime.then.step import Function


def _whole(thing: Any) -> Any:
    return thing


class Task(NamedTuple):
    """One thing that a model can be asked."""

    name: str
    head: str  # what the names of transformers' classes for it contain; empty if any will do
    function: Callable[[Network, Config, Options], Function]  # makes what `then` is given
    options: tuple[str, ...] = ()  # those of `Options` that it reads
    part: Callable[[Any], Any] = _whole  # gives the part of a model that it runs
    input: Mapping[str, Any] = {}  # keys of `[input]` that replace the checkpoint's
    extras: tuple[str, ...] = ()  # the kinds of extra output that the function needs
    takes_config: bool = True  # whether it can follow other geometry than the checkpoint's
    # For a model that is only a graph or a function: what makes the task's outputs from an array,
    # and the names under which that array is looked for among several.
    of_array: Callable[[Options, Any], dict[str, Any]] | None = None
    array_names: tuple[str, ...] = ()

    def amended(self, config: Config) -> Config:
        """Return a config that also gives the `extras`, each under the name of its kind."""
        extra = config.output.extra | {kind: kind for kind in self.extras}
        return replace(config, output=replace(config.output, extra=extra))


_ROWS = (
    Task(
        "embed",
        "",
        embed.Embed,
        options=("cuda_graphs",),
        part=embed.encoder_of,
        of_array=embed.of_vectors,
        array_names=("embedding", "image_embeds", "pooler_output"),
    ),
    Task(
        "classify",
        "ForImageClassification",
        classify.Classify,
        options=("top_k", "class_numbers", "cuda_graphs"),
        of_array=classify.of_logits,
        array_names=("logits",),
    ),
    Task(
        "detect",
        "ForObjectDetection",
        detect.Detect,
        options=("threshold", "class_numbers"),
        input={"orientation": True},
        extras=(detect.SIZES,),
    ),
    Task(
        "segment",
        "ForSemanticSegmentation",
        maps.Segment,
        input={"orientation": True},
        extras=(maps.SIZES,),
        takes_config=False,
    ),
    Task(
        "depth",
        "ForDepthEstimation",
        maps.Depth,
        input={"orientation": True},
        extras=(maps.SIZES,),
        takes_config=False,
    ),
)
TASKS = {task.name: task for task in _ROWS}


def named(name: object) -> Task:
    if not isinstance(name, str) or name not in TASKS:
        raise unknown("task", name, TASKS)
    return TASKS[name]


def options_for(
    task: Task | None, given: Mapping[str, Any], overrides: Mapping[str, Any] = {}
) -> Options:
    """Return a task's options. None stands for a default.

    An option that the task does not read is an error in `given`, and is ignored in `overrides`.
    """
    chosen = {name: value for name, value in given.items() if value is not None}
    for name in chosen:
        if task is None or name not in task.options:
            users = " or ".join(repr(row.name) for row in TASKS.values() if name in row.options)
            actual = "no task is given" if task is None else f"the task is {task.name!r}"
            raise ConfigError(f"{name} is for the task {users}, but {actual}")
    read = {name: value for name, value in overrides.items() if task and name in task.options}
    return replace(Options(**chosen), **read)

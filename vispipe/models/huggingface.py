"""Models of transformers, from a checkpoint or live."""

import itertools
import re
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, Literal

from vispipe.base.dtypes import DType
from vispipe.base.errors import ConfigError, quoted
from vispipe.importers import files
from vispipe.importers.files import JsonObject
from vispipe.importers.huggingface import releases
from vispipe.models.classes import Classes
from vispipe.models.libraries import failing_as, quietly, require
from vispipe.models.network import Network, takes_images
from vispipe.models.tasks.table import TASKS, Task

_NO_CODE = "vispipe never runs a checkpoint's code"
_MAX_NAMED = 3  # the missing weights that an error lists


def task_of_checkpoint(settings: JsonObject, wanted: Task | None) -> Task:
    """Return the task for a checkpoint's config.json, if the installed transformers can run it."""
    transformers = _transformers()
    model_type = settings.get("model_type")
    is_known = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    if not is_known and "auto_map" in settings:
        raise ConfigError(f"its model is defined by code of its own, and {_NO_CODE}")
    if not is_known:
        raise ConfigError(f"transformers {releases.version()} has no model {quoted(model_type)}")
    if kernel := next(_hub_kernels(settings), None):
        raise ConfigError(f"its config.json asks for the kernel {quoted(kernel)}, and {_NO_CODE}")
    if saved_class := _saved_class(settings):
        return _task_of_class(saved_class, wanted)
    if "auto_map" in settings:
        raise ConfigError(f"its class is defined by code of its own, and {_NO_CODE}")
    if wanted is None:
        raise ConfigError("its config.json names no class of transformers, so give the task")
    return wanted


def from_checkpoint(
    source: str, settings: JsonObject, task: Task, dtype: DType | None, revision: str | None
) -> Network:
    """Load the part of a checkpoint that a task runs. It is an error if weights for that lack."""
    transformers = _transformers()
    torch = require("torch")
    with quietly(), failing_as("it cannot be loaded"):
        options = {"revision": revision, "trust_remote_code": False}
        try:
            config = transformers.AutoConfig.from_pretrained(source, **options)
            if getattr(config, "use_pretrained_backbone", False):
                config.use_pretrained_backbone = False  # the checkpoint has those weights too
            model_class = _saved_class(settings) or getattr(transformers, f"AutoModel{task.head}")
            model, report = model_class.from_pretrained(
                source,
                config=config,
                dtype="auto" if dtype is None else getattr(torch, dtype.name),
                weights_only=True,
                ignore_mismatched_sizes=True,  # the report then names them
                output_loading_info=True,
                **options,
            )
        except ImportError as error:
            if "timm" in str(error):  # DETR's backbone is timm's
                require("timm")
            raise
        part = task.part(model)
        _refuse_random_weights(model, part, report, task)
        return Network(part, _classes(model, task), settings=settings)


def task_of_live(model: Any, wanted: Task | None) -> Task:
    releases.check_installed()
    return _task_of_class(type(model), wanted)


def from_live(model: Any, task: Task, dtype: DType | None) -> Network:
    return Network(task.part(model), _classes(model, task), dtype)


def default_backend(source: str, revision: str | None) -> Literal["torchvision", "pil"]:
    """Return the back end whose class the installed AutoImageProcessor loads for a checkpoint."""
    if releases.installed() >= (5,):
        return "torchvision"
    saved_class = files.find(source, revision).settings.get("image_processor_type")
    return "torchvision" if str(saved_class).endswith("Fast") else "pil"


def _task_of_class(model_class: type, wanted: Task | None) -> Task:
    """Return the wanted task if a class can do it. By default it is that of the class's head."""
    name = model_class.__name__
    if not takes_images(model_class):
        raise ConfigError(f"it is a {name}, which is not a model for images")
    names = " ".join(kind.__name__ for kind in model_class.__mro__)
    default = next((task for task in TASKS.values() if task.head and task.head in names), None)
    if wanted is None:
        if default is None and re.search("For[A-Z]", names):
            raise ConfigError(f"no task is for a {name}; the task 'embed' leaves its head out")
        return default or TASKS["embed"]
    if wanted.head and wanted is not default:
        raise ConfigError(f"it is a {name}, which has no head for the task {wanted.name!r}")
    return wanted


def _transformers() -> Any:
    transformers = require("transformers")
    releases.check_installed()
    return transformers


def _saved_class(settings: JsonObject) -> Any:
    """Return the class of transformers that a checkpoint was saved from, if it names one."""
    names = settings.get("architectures")
    if not (isinstance(names, list) and names and isinstance(names[0], str)):
        return None
    transformers = import_module("transformers")
    with failing_as("it cannot be loaded"):
        kind = getattr(transformers, names[0], None)
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    return kind if is_model else None


def _hub_kernels(settings: JsonObject, is_choice: bool = False) -> Iterator[str]:
    """Yield the repositories that a config names as implementations. Some releases import them."""
    for key, value in settings.items():
        chooses = is_choice or "_implementation" in key
        if isinstance(value, dict):
            yield from _hub_kernels(value, chooses)
        elif chooses and isinstance(value, str) and "/" in value:
            yield value


def _refuse_random_weights(model: Any, part: Any, report: Mapping[str, Any], task: Task) -> None:
    """Raise if a part of a model has weights that were not loaded, unless it can do without."""
    mismatched = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    tensors = model.state_dict(keep_vars=True)
    unloaded = {key: tensors[key] for key in [*report["missing_keys"], *mismatched]}
    pooler = getattr(part, "pooler", None)
    if pooler is not None and _ids(pooler) & set(map(id, unloaded.values())):
        part.pooler = None
    used = _ids(part)
    lacking = []
    for key, tensor in sorted(unloaded.items()):
        if key.endswith("mask_token"):
            tensor.data.zero_()  # only training reads it, but the fingerprint must not vary
        elif id(tensor) in used and tensor.is_floating_point():
            lacking.append(key)
    if lacking:
        names = ", ".join(lacking[:_MAX_NAMED]) + (", ..." if lacking[_MAX_NAMED:] else "")
        raise ConfigError(
            f"{len(lacking):,} of the weights for the task {task.name!r} are missing or "
            f"have another shape than its config.json says: {names}"
        )


def _ids(module: Any) -> set[int]:
    return set(map(id, itertools.chain(module.parameters(), module.buffers())))


def _classes(model: Any, task: Task) -> Classes:
    if not task.head:
        return Classes()
    names = model.config.id2label
    count = max(model.config.num_labels, max(names, default=0) + 1)
    return Classes(str(names.get(number, f"LABEL_{number}")) for number in range(count))

"""Models of timm, from a checkpoint or live."""

import os
from typing import Any

from vispipe.base.dtypes import DType
from vispipe.base.errors import ConfigError
from vispipe.importers.files import JsonObject
from vispipe.models.classes import Classes, imagenet
from vispipe.models.libraries import failing_as, quietly, require
from vispipe.models.network import Network
from vispipe.models.tasks.table import TASKS, Task


def load(source: str, settings: JsonObject, revision: str | None) -> Any:
    """Return the model in a folder or on the Hub, given its config.json."""
    timm = require("timm")
    if os.path.isdir(source):
        name = f"local-dir:{source}"
    else:
        name = f"hf-hub:{source}@{revision}" if revision else f"hf-hub:{source}"
    with quietly(), failing_as("it cannot be loaded"):
        model = timm.create_model(name, pretrained=True)
        # If these differ, timm leaves the head random, and lets any other weights be missing.
        built = (settings.get("model_args") or {}).get("num_classes")
        if built not in (None, model.pretrained_cfg.get("num_classes")):
            raise ConfigError("its 'model_args' and its 'num_classes' disagree")
    return model


def task_of(model: Any, wanted: Task | None) -> Task:
    default = TASKS["classify" if getattr(model, "num_classes", 0) else "embed"]
    if wanted is not None and wanted.head and wanted is not default:
        raise ConfigError(f"this model of timm has no head for the task {wanted.name!r}")
    return wanted or default


def network_of(model: Any, task: Task, dtype: DType | None, settings: Any = None) -> Network:
    return Network(model, _classes(model) if task.head else Classes(), dtype, settings)


def _classes(model: Any) -> Classes:
    """Return a model's own names or else, as timm assumes from their number, ImageNet's."""
    count = model.num_classes
    saved = model.pretrained_cfg.get("label_names") or ()
    if isinstance(saved, dict):
        names = [saved.get(str(n), saved.get(n, f"LABEL_{n}")) for n in range(count)]
    elif len(saved) == count:  # a new head leaves the old one's names behind
        names = list(saved)
    else:
        ids, lemmas = imagenet(count)
        return Classes(lemmas or (f"LABEL_{n}" for n in range(count)), ids)
    descriptions = model.pretrained_cfg.get("label_descriptions")
    described = descriptions if isinstance(descriptions, dict) else {}
    return Classes(map(str, names), (str(described.get(name, name)) for name in names))

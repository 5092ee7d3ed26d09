"""The entry to the stand-ins for transformers' processors. Importing it needs no torch."""

from importlib import import_module
from typing import Any, TypeVar

from vispipe.base.errors import ConfigError

T = TypeVar("T")


def accelerate(processor: T, device: str = "auto", dtype: Any = None) -> T:
    """Return a copy of a transformers processor that gives the same results, through vispipe.

    `processor` is an image or video processor, or a multimodal one that holds such. It may also be
    a pipeline of transformers or a SentenceTransformer, whose copy shares the model. Tensors are
    returned on `device`, with floats in `dtype` if that is given. A call that vispipe cannot match
    goes to the processor's own code, and each cause of that is logged once.
    """
    try:
        import_module("torch")
        import_module("transformers")
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"accelerate needs {error.name}; run: pip install torch torchvision transformers"
        ) from None
    from vispipe.integrations import holders, stand_ins

    make = holders.accelerated if holders.is_holder(processor) else stand_ins.of
    return make(processor, device, dtype)  # type: ignore[no-any-return]

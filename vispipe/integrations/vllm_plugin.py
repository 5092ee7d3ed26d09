"""The plugin that accelerates vLLM's processors. vLLM loads it always, so it is off by default."""

import functools
import logging
import os
from typing import Any

_MAX_PROCESSORS = 128  # as many as vLLM keeps
# The connector repeats this release's checks on a file's size, and a later one may have more.
_CONNECTOR_RELEASE = "0.36."
_log = logging.getLogger("vllm.vispipe")


def register() -> None:
    """Turn the plugin on if VISPIPE_VLLM names a device, or is 1 for the CPU.

    The CPU is the default, since vLLM keeps no GPU memory for the process that prepares images.
    """
    device = os.environ.get("VISPIPE_VLLM", "")
    if device in ("", "0"):
        return
    _accelerate_processors("cpu" if device == "1" else device)
    _install_connector()


def _install_connector() -> None:
    from vllm import __version__

    if not __version__.startswith(_CONNECTOR_RELEASE):
        _log.warning("vispipe decodes images only for vLLM %sx", _CONNECTOR_RELEASE)
        return
    from vispipe.integrations.vllm import connector

    connector.install()


def _accelerate_processors(device: str) -> None:
    from vllm.multimodal.processing.context import InputProcessingContext

    from vispipe.importers.live import is_a
    from vispipe.integrations.accelerated import accelerate

    original = InputProcessingContext.get_hf_processor

    @functools.lru_cache(_MAX_PROCESSORS)
    def accelerated(processor: Any) -> Any:
        part = getattr(processor, "image_processor", None)
        if not (is_a(processor, "ProcessorMixin") and is_a(part, "BaseImageProcessor")):
            return processor
        name = type(processor).__name__
        _log.info("vispipe stands in for %s on %s", name, device)
        return accelerate(processor, device)

    @functools.wraps(original)
    def get_hf_processor(*arguments: Any, **keywords: Any) -> Any:
        return accelerated(original(*arguments, **keywords))

    InputProcessingContext.get_hf_processor = get_hf_processor

"""The plugin that accelerates vLLM's processors. vLLM loads it always, so it is off by default."""

import functools
import logging
import os
from typing import Any

_MAX_PROCESSORS = 128  # as many as vLLM keeps


def register() -> None:
    """Turn the plugin on if VISPIPE_VLLM names a device, or is 1 for the CPU.

    The CPU is the default, since vLLM keeps no GPU memory for the process that prepares images.
    """
    device = os.environ.get("VISPIPE_VLLM", "")
    if device in ("", "0"):
        return
    from vllm.multimodal.processing.context import InputProcessingContext

    from vispipe.importers.live import is_a
    from vispipe.integrations.accelerated import accelerate

    if device == "1":
        device = "cpu"
    original = InputProcessingContext.get_hf_processor

    @functools.lru_cache(_MAX_PROCESSORS)
    def accelerated(processor: Any) -> Any:
        part = getattr(processor, "image_processor", None)
        if not (is_a(processor, "ProcessorMixin") and is_a(part, "BaseImageProcessor")):
            return processor
        name = type(processor).__name__
        logging.getLogger("vllm.vispipe").info("vispipe stands in for %s on %s", name, device)
        return accelerate(processor, device)

    @functools.wraps(original)
    def get_hf_processor(*arguments: Any, **keywords: Any) -> Any:
        return accelerated(original(*arguments, **keywords))

    InputProcessingContext.get_hf_processor = get_hf_processor

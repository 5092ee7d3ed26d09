"""The settings of torch, for a process or a thread, that change a processor's results."""

import sys
from typing import Any

from vispipe.importers import live
from vispipe.importers.files import JsonObject


def current() -> tuple[Any, ...]:
    """Return those settings. A comparison with a processor holds only while they stay the same."""
    torch = sys.modules["torch"]
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else False
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        autocast,
        torch.get_num_threads() > 1,
        torch.backends.mkldnn.enabled,
    )


def other_arithmetic(config: JsonObject) -> str | None:
    """Return why torch would now round otherwise than a config does, if it is known to.

    Test images can miss these differences.
    """
    if (torch := sys.modules.get("torch")) is None:
        return None
    for stage in live.stages_of(config):
        match = stage.get("match", "")
        if match.startswith("torch") and torch.get_default_dtype() != torch.float32:
            return f"torch's default type is {torch.get_default_dtype()}, in which it computes"
        is_linear = match.startswith("torch-") and stage.get("filter") == "bilinear"
        if is_linear and torch.get_num_threads() == 1:
            return "with one thread, torch rounds its resize in floats differently"
        if match == "torch-blurred" and torch.backends.cpu.get_cpu_capability() != "AVX512":
            return "without AVX-512, torch rounds its blur differently"
    return None

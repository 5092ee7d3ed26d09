"""Image files to the tensor that a vision model expects, with the reference's bits."""

from importlib import import_module
from typing import TYPE_CHECKING

from vispipe.base.errors import ConfigError, DeviceError, Error, InputError

__all__ = [
    "Batch",
    "ConfigError",
    "DeviceError",
    "Error",
    "InputError",
    "Pipeline",
    "Planes",
    "accelerate",
    "asgi_app",
    "frames",
    "load",
    "read",
    "read_output",
]

# These load on first use, so that `--help` and the pytest plugin do not wait for NumPy.
_HOMES = {
    "Batch": "runtime.batch",
    "Pipeline": "pipeline",
    "Planes": "inputs.planes",
    "accelerate": "integrations.accelerated",
    "asgi_app": "server.mounting",
    "frames": "sources.frames",
    "load": "models.loading",
    "read": "sources.reading",
    "read_output": "jobs.reader",
}

if TYPE_CHECKING:
    from vispipe.inputs.planes import Planes
    from vispipe.integrations.accelerated import accelerate
    from vispipe.jobs.reader import read_output
    from vispipe.models.loading import load
    from vispipe.pipeline import Pipeline
    from vispipe.runtime.batch import Batch
    from vispipe.server.mounting import asgi_app
    from vispipe.sources.frames import frames
    from vispipe.sources.reading import read
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'vispipe' has no attribute {name!r}")
        value = getattr(import_module(f"vispipe.{_HOMES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})

"""Image files to the tensor that a vision model expects, with the reference's bits."""

from vispipe.batch import Batch
from vispipe.errors import ConfigError, DeviceError, Error, InputError
from vispipe.pipeline import Pipeline

__all__ = ["Batch", "ConfigError", "DeviceError", "Error", "InputError", "Pipeline"]

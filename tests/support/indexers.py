"""Decides whether the GPU or the host finds the blocks of progressive JPEGs."""

from unittest import mock

from vispipe.backends.cuda.decoders import ProgressiveJpeg

_GPU_WEIGHTS = {"gpu": 0.0, "host": 1e9}
NAMES = list(_GPU_WEIGHTS)


def only(name):
    """A context in which this one indexes every file."""
    return mock.patch.object(ProgressiveJpeg, "gpu_weight", _GPU_WEIGHTS[name])

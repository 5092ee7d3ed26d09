"""The installed image processors of transformers. Import it after making sure of transformers."""

import importlib
import os
from functools import cache
from pathlib import Path

import pytest
import torch
import torchvision
import transformers
from packaging.version import Version
from PIL import Image

from vispipe.importers.huggingface.images import ONLY_PIL, REFUSED_OPTIONS
from vispipe.importers.huggingface.processors import LANCZOS, PROCESSORS

CASES = int(os.environ.get("VISPIPE_PROCESSOR_CASES", 3))
# These take a list of samples, each a list of images.
NESTED = {name for name, processor in PROCESSORS.items() if processor.output.get("nested")}
NESTED |= {"GraniteDocling", "Idefics3", "SmolVLM", "UltraVBert"}
IS_OLDER = Version(transformers.__version__) < Version("5.27")
HAS_LANCZOS = Version(torchvision.__version__) >= Version("0.27")
# transformers 5.17 has other results for these, as importers/comparison.py says.
CHANGED = {"DeepseekVL", "DeepseekVLHybrid", "Idefics2", "Janus", "MiniCPMV4_6", "RfDetr"}


@cache
def classes():
    """Return the classes by their names and back ends."""
    classes = {}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/image_processing_*.py")):
        module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        for name, value in vars(module).items():
            is_own = isinstance(value, type) and value.__module__ == module.__name__
            if is_own and issubclass(value, transformers.BaseImageProcessor):
                base, _, suffix = name.partition("ImageProcessor")
                classes[base, "pil" if suffix or base in ONLY_PIL else "torchvision"] = value
    return classes


@pytest.fixture(autouse=True)
def two_threads():
    """With one thread, torch's bilinear resize in floats rounds differently."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def usual_backend(name):
    return "pil" if name in ONLY_PIL else "torchvision"


def required(name):
    """Return the settings that turn off what a class does by default and vispipe refuses."""
    return dict.fromkeys(set(REFUSED_OPTIONS) & set(PROCESSORS[name].defaults), False)


def class_of(name, backend):
    """Return a class, or skip the test if it is not the variant that vispipe equals."""
    if IS_OLDER and (name in CHANGED or (name, backend) not in classes()):
        pytest.skip("needs a newer transformers")
    if backend == "pil" and not Image.__version__.startswith("13."):
        pytest.skip("needs Pillow 13")
    if PROCESSORS[name].defaults["resample"] == LANCZOS and not HAS_LANCZOS:
        pytest.skip("needs a newer torchvision")
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs AVX2")
    if name == "Owlv2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("needs AVX-512")
    return classes()[name, backend]

"""Every image processor of transformers beside its imported config, on seeded sizes and options.

VISPIPE_PROCESSOR_CASES sets the number of random settings for each class and back end.
"""

import copy
import importlib
import json
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version
from PIL import Image
from processor_cases import small, varied
from support import assert_same_bits, noise

import vispipe
from vispipe import importers
from vispipe.importers.hugging_face import ONLY_PIL, ONLY_TORCHVISION, REFUSED, REFUSED_OPTIONS
from vispipe.importers.processors import PROCESSORS

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

CASES = int(os.environ.get("VISPIPE_PROCESSOR_CASES", 3))
# These take a list of samples, each a list of images.
NESTED = {name for name, processor in PROCESSORS.items() if processor.output.get("nested")}
NESTED |= {"GraniteDocling", "Idefics3", "SmolVLM", "UltraVBert"}
FILES = sorted(Path(transformers.__file__).parent.glob("models/*/image_processing_*.py"))
IS_OLDER = Version(transformers.__version__) < Version("5.27")
# transformers 5.17 has other results for these, as docs/models.md says.
CHANGED = {"DeepseekVL", "DeepseekVLHybrid", "Janus", "Fuyu", "MiniCPMV4_6", "RfDetr"}
CHANGED |= {"Idefics2", "Idefics3", "SmolVLM"}
REFUSED_WITH_PIL = {"Nougat", "Owlv2"}


@pytest.fixture(scope="module")
def classes():
    """The installed classes, by their names and back ends."""
    found, threads = {}, torch.get_num_threads()
    for path in FILES:
        module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        for name, value in vars(module).items():
            is_own = isinstance(value, type) and value.__module__ == module.__name__
            if is_own and issubclass(value, transformers.BaseImageProcessor):
                base, _, suffix = name.partition("ImageProcessor")
                found[base, "pil" if suffix or base in ONLY_PIL else "torchvision"] = value
    torch.set_num_threads(2)  # with one, torch's bilinear resize in floats rounds differently
    yield found
    torch.set_num_threads(threads)


def reference_of(classes, name, backend):
    if IS_OLDER and (name in CHANGED or (name, backend) not in classes):
        pytest.skip("needs a newer transformers")
    if backend == "pil" and not Image.__version__.startswith("13."):
        pytest.skip("needs Pillow 13")
    if classes[name, backend].__dict__.get("resample") == 1 and torchvision.__version__ < "0.27":
        pytest.skip("with this torchvision, transformers puts bicubic in the place of Lanczos")
    return classes[name, backend]


def outputs_of(processor, name, images):
    """Return the reference's outputs as arrays, or None if it fails."""
    try:
        result = processor([[x] for x in images] if name in NESTED else images, return_tensors="pt")
    except Exception:  # it has no error type of its own
        return None
    result = {"pixel_values": result} if torch.is_tensor(result) else dict(result)
    if name == "Eomt":
        assert result.pop("patch_offsets") == []
    if name == "OneFormer":
        assert result.pop("task_inputs") == ["the task is panoptic"]
    for key, value in result.items():
        if isinstance(value, list) and torch.is_tensor(value[0]):
            if len({x.shape for x in value}) > 1:
                return None
            result[key] = value = torch.stack(value)
        if torch.is_tensor(value) and value.dtype == torch.bfloat16:
            result[key] = value.float()
    return {key: np.asarray(value) for key, value in result.items()}


def assert_equal(pipe, images, expected):
    found = pipe(images).numpy()
    assert set(found) == set(expected)
    for key, array in expected.items():
        array = array.astype(np.float32) if array.dtype == np.uint8 else array
        assert_same_bits(found[key], array, f"{key} of {[image.size for image in images]}")


def random_images(rng, count, low=6, high=260):
    sizes = [
        [int(math.exp(rng.uniform(*map(math.log, (low, high))))) for _ in "hw"]
        for _ in range(count)
    ]
    pixels = np.random.default_rng(rng.getrandbits(32))
    return [Image.fromarray(noise(pixels, *size)) for size in sizes]


def config_of(folder, name, backend, settings):
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(settings | {"image_processor_type": f"{name}ImageProcessor"}))
    return importers.convert(folder, backend)


def variants():
    for name in PROCESSORS:
        yield from [(name, "torchvision")] * (name not in ONLY_PIL)
        yield from [(name, "pil")] * (name not in ONLY_TORCHVISION | REFUSED_WITH_PIL)


@pytest.mark.parametrize(("name", "backend"), variants())
def test_random_settings_and_sizes_give_equal_outputs(classes, tmp_path, name, backend):
    kind, rng, compared = reference_of(classes, name, backend), random.Random(name + backend), 0
    for case in range(CASES):
        settings = varied(name, rng) if case else small(name)
        try:
            processor = kind.from_dict(copy.deepcopy(settings))
        except Exception:
            continue
        try:
            pipe = vispipe.Pipeline(config_of(tmp_path, name, backend, settings), "cpu", "f32")
        except vispipe.ConfigError as error:
            assert case, error
            continue
        images = random_images(rng, 4)
        with pipe:
            for batch in (images, *([image] for image in images)):
                if expected := outputs_of(processor, name, batch):
                    try:
                        assert_equal(pipe, batch, expected)
                        compared += 1
                    except (AssertionError, vispipe.Error) as error:
                        error.add_note(f"settings: {settings}")
                        # LFM2-VL's reference lets a sliver of an image overrun its own padding.
                        if not (name == "Lfm2Vl" and "more than pad_to" in str(error)):
                            raise
    assert compared


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_defaults_are_the_classes_and_give_equal_outputs(classes, tmp_path, name):
    backend = "pil" if name in ONLY_PIL else "torchvision"
    settings = dict.fromkeys(set(REFUSED_OPTIONS) & set(PROCESSORS[name].defaults), False)
    processor = reference_of(classes, name, backend)(**settings)
    processor.save_pretrained(tmp_path)
    saved = vispipe.Pipeline.from_pretrained(tmp_path, "cpu", "f32")
    bare = vispipe.Pipeline(config_of(tmp_path, name, backend, settings), "cpu", "f32")
    images = random_images(random.Random(name), max(CASES // 3, 1), 330, 1300)
    for image in images:
        expected = outputs_of(processor, name, [image])
        for pipe in [saved] + [bare] * (not IS_OLDER):
            assert_equal(pipe, [image], expected)


def test_every_class_is_supported_or_refused_with_a_reason(classes):
    names = {name for name, _ in classes}
    assert names <= {*PROCESSORS, *REFUSED}
    if not IS_OLDER:
        assert names == {*PROCESSORS, *REFUSED}
        without_pil = {name for name in PROCESSORS if (name, "pil") not in classes}
        assert without_pil == ONLY_TORCHVISION

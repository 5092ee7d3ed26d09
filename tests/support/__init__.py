"""Helpers that many test modules share. Those for one subject are in the modules beside this."""

import io
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import vispipe

ROOT = Path(__file__).parents[2]
SAMPLES = sorted(p for p in (ROOT / "sample_images").iterdir() if p.suffix in (".jpg", ".png"))
PIXELS = {"layout": "hwc", "dtype": "u8"}


def child_environment():
    """In which another process imports what this one does, from any folder."""
    path = os.pathsep.join([str(ROOT), *filter(None, sys.path)])
    # This run's options would change what a test's own pytest prints.
    return os.environ | {"PYTHONPATH": path, "PYTEST_ADDOPTS": ""}


def public_files(pattern):
    """Public test images are not part of the project; without them the test is skipped."""
    folder = Path(os.environ.get("VISPIPE_TEST_DATA", ROOT.parent / "shared"))
    return sorted(folder.glob(pattern)) or pytest.skip(f"no {pattern} in {folder}")


def bytes_in(scratch):
    return sum(block.memory.size for block in scratch._blocks)


def pixel_config(*stages, **policy):
    return {"stages": list(stages), "input": policy, "output": PIXELS}


def tensor_config(stages, axes=("row", "column"), dtype="f32", **tensors):
    return {
        "stages": stages,
        "input": {"kind": "tensor", "axes": list(axes)},
        "tensors": tensors,
        "output": {"dtype": dtype},
    }


def values(batch):
    """The main output."""
    return next(iter(batch.numpy().values()))


def on_cpu(config, items, **options):
    with vispipe.Pipeline(config, "cpu") as pipe:
        return values(pipe(items, **options))


def outcomes(pipe, items, batch_size=64):
    """Each input's array or error message, and the routes that they took, for any mix of sizes."""
    results, routes = {}, {}
    for batch in pipe.map(items, batch_size, "skip"):
        results |= dict(zip(batch.indices, values(batch), strict=True))
        results |= {index: str(error) for index, error in batch.errors.items()}
        for route, count in batch.timings["routes"].items():
            routes[route] = routes.get(route, 0) + count
    return [results[index] for index in range(len(items))], routes


def assert_same_bits(actual, expected, note=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    bits = f"u{actual.itemsize}"
    if not np.array_equal(actual.view(bits), expected.view(bits)):  # the report's maker is slow
        np.testing.assert_array_equal(actual.view(bits), expected.view(bits), err_msg=str(note))


def pick(rng, options):
    """What `rng.choice(options)` would draw, several times sooner, for the makers' inner loops."""
    return options[rng.integers(len(options))]


def noise(rng, height, width):
    """Random pixels, a third of them at either extreme, so that filters overshoot."""
    return rng.integers(-64, 320, (height, width, 3)).clip(0, 255).astype(np.uint8)


def encode(image, kind, **options):
    buffer = io.BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    # Pillow's own guess at the size of a progressive JPEG is too small for noise.
    with mock.patch.object(ImageFile, "MAXBLOCK", 1 << 22):
        image.save(buffer, kind, **options)
    return buffer.getvalue()


def assert_equal_pillow(pipe, files):
    """Compare each file's upright pixels, and return the routes that they took."""
    results, routes = outcomes(pipe, files, 256)
    for index, (result, data) in enumerate(zip(results, files, strict=True)):
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert not isinstance(result, str), result
        assert_same_bits(result, np.asarray(upright.convert("RGB")), index)
    return routes


def pillow_pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def scattered(rng, array):
    """The same values in other memory: permuted, sliced, offset and reversed."""
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, 1, 2, -1, -3], array.ndim)
    starts = rng.choice([0, 0, 1], array.ndim)
    sizes = np.array(array.shape, int)[order]
    base = np.zeros(starts + sizes * abs(steps), array.dtype)
    cuts = [slice(start, None) for start in starts]
    view = base[*cuts, ...][*(slice(None, None, step) for step in steps), ...]
    view = view.transpose(np.argsort(order))
    view[...] = array
    return view


def needs_hub(model):
    hub = pytest.importorskip("huggingface_hub")
    pytest.importorskip("timm" if model.startswith("timm") else "transformers")
    try:
        hub.hf_hub_download(model, "config.json")
    except OSError:
        pytest.skip("needs the Hugging Face Hub")


def opencv(release):
    """Return OpenCV of this release or a later one, if it has the warps that vispipe equals."""
    cv2 = pytest.importorskip("cv2")
    if release == 5 and cv2.__version__ < "5":
        pytest.skip("needs OpenCV 5")
    if release == 5 and "AVX2" not in cv2.getCPUFeaturesLine().replace("*", "").split():
        pytest.skip("needs AVX2")
    return cv2


def torch_with_avx2():
    """A fixture of the variant that vispipe equals: with AVX2, and more than one thread."""
    torch = pytest.importorskip("torch")
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs AVX2")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield torch
    torch.set_num_threads(threads)

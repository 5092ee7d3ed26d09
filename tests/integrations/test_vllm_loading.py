"""The lazy images of the plugin for vLLM. tests/scenarios/vllm_scenario.py tries them in vLLM."""

import contextlib
import copy
import io
import pickle
from functools import partial
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from support.served_files import DAMAGED, OTHER, PLAIN

from vispipe.decode.image import pictures
from vispipe.integrations.vllm.lazy_images import LazyImage
from vispipe.integrations.vllm.loading import Loader, Reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")
WHITE = (255, 255, 255)
TURNED = PLAIN["JPEG turned by 6"]


def turn(image):
    with contextlib.suppress(Exception):
        return ImageOps.exif_transpose(image)
    return image


def convert(background, image):
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba, flat = image.convert("RGBA"), Image.new("RGB", image.size, background)
    flat.paste(rgba, mask=rgba)
    return flat


def by_pillow(data, background=WHITE):
    """Load a file as vLLM does."""
    image = turn(Image.open(io.BytesIO(data)))
    image.load()
    converted = convert(background, image)
    return converted, converted is not image


def load(loader, data, background=WHITE):
    """Return what is loaded, and a spy on the reference's decoder."""
    spy = mock.Mock(side_effect=partial(by_pillow, background=background))
    reference = Reference(spy, turn, partial(convert, background), background)
    return loader.load(data, Image.open(io.BytesIO(data)), reference), spy


def outcome(function):
    try:
        image, is_converted = function()[:2]
        return image.size, image.mode, image.info, np.asarray(image).tobytes(), is_converted
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("background", [WHITE, (9, 200, 70)])
@pytest.mark.parametrize("name", PLAIN | OTHER | DAMAGED)
def test_a_file_gives_the_references_image_or_error(name, background):
    data = (PLAIN | OTHER | DAMAGED)[name]
    ours = outcome(lambda: load(Loader(), data, background)[0])
    assert ours == outcome(lambda: by_pillow(data, background))
    if name not in DAMAGED:
        loaded, spy = load(Loader(), data, background)
        np.asarray(loaded.image)
        assert isinstance(loaded.image, LazyImage) == (name in PLAIN) != spy.called


@pytest.mark.parametrize("size", [(1, 1), (1, 5), (5, 1)])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_thin_image_is_turned_too(mode, size):
    image, exif = by_pillow(TURNED)[0].convert(mode).crop((0, 0, *size)), Image.Exif()
    for orientation in range(1, 9):
        exif[274] = orientation
        data = saved(image, exif=exif)
        assert load(Loader(), data)[0].image == by_pillow(data)[0]


def test_files_with_random_damage_give_the_references_image_or_error():
    rng = np.random.default_rng(0)
    for name, whole in PLAIN.items():
        for _ in range(25):
            data = bytearray(whole)
            at = rng.integers(len(data) if rng.random() < 0.5 else min(len(data), 700))
            data[at] = rng.integers(256)
            data = bytes(data)
            with contextlib.suppress(Exception):
                if max(Image.open(io.BytesIO(data)).size) > 2000:
                    continue
            ours = outcome(lambda data=data: load(Loader(), data)[0])
            assert ours == outcome(partial(by_pillow, data)), (name, at)


@pytest.mark.parametrize("name", PLAIN | OTHER)
def test_a_cached_file_is_decoded_only_if_its_pixels_are_used(name):
    data, loader = (PLAIN | OTHER)[name], Loader()
    loader.record(load(loader, data)[0], lambda: True)
    expected, is_converted = by_pillow(data)
    with mock.patch.object(pictures, "decode", side_effect=AssertionError):
        loaded, spy = load(loader, data)
        image = loaded.image
        assert (image.size, image.mode, image.info) == (expected.size, "RGB", expected.info)
        with contextlib.suppress(SyntaxError):  # vLLM's hasher asks for it, damaged or not
            image.getexif()
        loader.record(loaded, lambda: True)
    assert loaded.is_converted == is_converted
    assert image.decoding is None and not spy.called
    assert image.tobytes() == expected.tobytes()


def test_a_file_is_decoded_at_once_unless_it_is_cached_with_these_options():
    loader, is_cached = Loader(), mock.Mock(return_value=True)
    loader.record(load(loader, TURNED)[0], is_cached)
    assert load(loader, TURNED)[0].image.decoding is None
    assert load(loader, TURNED, (0, 0, 0))[0].image.decoding is not None
    assert load(loader, TURNED + b"\0")[0].image.decoding is not None
    is_cached.return_value = False
    assert load(loader, TURNED)[0].image.decoding is not None


def test_the_least_recent_records_are_dropped():
    loader = Loader(max_bytes=2500)
    first, second, third = (PLAIN[f"PNG in {mode}"] for mode in ("RGB", "L", "LA"))
    for data in (first, second, first, third):
        loader.record(load(loader, data)[0], lambda: True)
    is_known = [load(loader, data)[0].image.decoding is None for data in (first, second, third)]
    assert is_known == [True, False, True]


def drawn_on(image):
    ImageDraw.Draw(image).line((0, 0, 40, 40), "red")
    return image


def pasted(image):
    canvas = Image.new("RGB", (99, 99))
    canvas.paste(image, (3, 4))
    return canvas


def saved(image, **options):
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()


USES = {
    "itself": lambda image: image,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "convert": lambda image: image.convert("L"),
    "resize": lambda image: image.resize((20, 30)),
    "crop": lambda image: image.crop((1, 2, 30, 60)),
    "thumbnail": lambda image: image.thumbnail((9, 9)) or image,
    "putalpha": lambda image: image.putalpha(7) or np.array(image).tolist(),
    "split": lambda image: image.split(),
    "getpixel": lambda image: image.getpixel((44, 69)),
    "getexif": lambda image: dict(image.getexif()),
    "exif_transpose": ImageOps.exif_transpose,
    "pad": lambda image: ImageOps.pad(image, (80, 80)),
    "array": lambda image: np.array(image).tolist(),
    "core": lambda image: image.im.size,
    "draw": lambda image: np.array(drawn_on(image)).tolist(),
    "paste": pasted,
    "save": saved,
    "close": lambda image: image.close() or outcome(lambda: (image, False)),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_lazy_image_behaves_as_the_loaded_one(use):
    assert use(by_pillow(TURNED)[0]) == use(load(Loader(), TURNED)[0].image)


def test_a_processor_reads_lazy_images_without_loading_them(caplog):
    transformers = pytest.importorskip("transformers")
    from support.stand_ins import PT, assert_same, logged

    import vispipe

    reference = transformers.CLIPImageProcessor()
    fast = vispipe.accelerate(reference, "cpu")
    ours = [load(Loader(), data)[0].image for data in PLAIN.values()]
    theirs = [by_pillow(data)[0] for data in PLAIN.values()]
    assert_same(fast(ours, **PT), reference(theirs, **PT))
    assert all(isinstance(image, LazyImage) for image in ours)
    for images in (ours, theirs):
        drawn_on(images[0])
        images[1].info["transparency"] = theirs[1].getpixel((0, 0))
    assert_same(fast(ours, **PT), reference(theirs, **PT))
    assert not logged(caplog)

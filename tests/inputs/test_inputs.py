"""What counts as an input is the same at every entrance."""

import base64
import io
import urllib.parse

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, encode, noise, on_cpu, pixel_config, tensor_config, values

import vispipe
from vispipe.decode.image.pillow import pil_memory

PIXELS = noise(np.random.default_rng(0), 24, 32)
DATA = encode(PIXELS, "PNG")
TEXT = base64.b64encode(DATA).decode()


def written():
    file = io.BytesIO()
    file.write(DATA)
    return file


FORMS = {
    "file": lambda path: io.BytesIO(DATA),
    "file at its end": lambda path: written(),
    "open file": lambda path: path.open("rb"),
    "dict of bytes": lambda path: {"bytes": DATA, "path": "elsewhere.png"},
    "dict of a path": lambda path: {"bytes": None, "path": str(path)},
    "array of bytes": lambda path: np.frombuffer(DATA, np.uint8),
    "strided array of bytes": lambda path: np.frombuffer(DATA, np.uint8).repeat(2)[::2],
    "base64 URI": lambda path: f"data:image/png;base64,{TEXT}",
    "quoted URI": lambda path: f"data:,{urllib.parse.quote(DATA)}",
    "array of objects": lambda path: np.array([Image.open(path).filename], object),
    "array of names": lambda path: np.array([str(path)]),
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.png").write_bytes(DATA)
    return tmp_path / "a.png"


def causes(pipe, item):
    """Return the error at each entrance."""
    with pytest.raises(vispipe.InputError) as caught:
        pipe.shapes([item])
    batches = pipe([item], on_error="skip"), next(pipe.map([item, DATA], on_error="skip"))
    errors = [batch.errors[0] for batch in batches]
    return {str(error) for error in (*errors, caught.value, pipe.submit(item).exception())}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_at_each_entrance(build, path, form):
    pipe, given = build(pixel_config()), FORMS[form](path)
    batches = [pipe(given), *pipe.map(given)]
    if form not in ("array of objects", "array of names"):
        batches += [pipe([given]), pipe.submit(given).result()]
    for batch in batches:
        assert_same_bits(values(batch), PIXELS[None])
    assert pipe.shapes(given) == pipe.shapes(PIXELS)
    getattr(given, "close", bool)()


def test_a_files_bytes_on_the_device(build):
    given = build.resident(np.frombuffer(DATA, np.uint8).copy())
    assert_same_bits(values(build(pixel_config())(given)), PIXELS[None])


def closed_file():
    with io.BytesIO(DATA) as file:
        return file


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (TEXT, "input 0: it looks like base64 text"),
        (base64.encodebytes(encode(PIXELS, "JPEG")).decode(), "input 0: it looks like base64"),
        (TEXT.encode(), "input 0: these bytes look like base64"),
        ("http://127.0.0.1:1/a.png", "http://127.0.0.1:1/a.png: it is a URL"),
        ("data:image/png;base64,A", "input 0: the data: URI is damaged"),
        (io.StringIO("text"), "input 0: the file is open as text"),
        (closed_file(), "input 0: the file object cannot be read: I/O operation on closed file"),
        ({"bytes": b"junk", "path": "cat.png"}, "cat.png: not an image"),
        ({"bytes": None, "path": None}, "input 0: expected a path"),
        ({"bytes": DATA, "rotate": 90}, "input 0: unknown key 'rotate' in its dict"),
        ("a\0b", "a\0b: embedded null"),
        (np.zeros((4, 4, 3), "f4"), "input 0: an image array must be u8"),
    ],
    ids=range(12),
)
def test_what_is_no_image_is_named_alike_everywhere(item, message):
    (cause,) = causes(vispipe.Pipeline(pixel_config(), "cpu"), item)
    assert (cause[: len(message)], len(cause) < 300) == (message, True)


def test_map_reads_a_file_before_its_generator_closes_it(path):
    def files():
        for _ in range(5):
            with path.open("rb") as file:
                yield file

    batches = vispipe.Pipeline(pixel_config(), "cpu").map(files(), 2, "raise")
    assert_same_bits(np.concatenate(list(map(values, batches))), np.stack([PIXELS] * 5))


def test_map_takes_a_folder(path):
    path.with_name("b.png").write_bytes(encode(~PIXELS, "PNG"))
    path.with_name("notes.txt").write_text("not an image")
    (batch,) = vispipe.Pipeline(pixel_config(), "cpu").map(path.parent)
    assert_same_bits(values(batch), np.stack([PIXELS, ~PIXELS]))


@pytest.mark.parametrize("count", [1, 3, 40])
def test_a_map_with_nothing_usable_raises(count):
    pipe = vispipe.Pipeline(pixel_config(), "cpu")
    for items in ([(DATA, "cat")] * count, np.zeros((3, 24, 32), np.uint8)):
        with pytest.raises(vispipe.InputError, match="usable type: input 0: "):
            list(pipe.map(items, 2, "skip"))
    batches = pipe.map([None] * count + [DATA], 1, "skip")
    assert [batch.indices for batch in batches] == [[]] * count + [[count]]
    with pytest.raises(vispipe.InputError, match="usable type"):
        list(vispipe.Pipeline(tensor_config([]), "cpu").map([DATA] * count, on_error="skip"))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_pil_pixels_are_taken_however_pillow_holds_them(mode, request):
    source = Image.fromarray(noise(np.random.default_rng(1), 61, 93)).convert(mode)
    expected = np.asarray(source.convert("RGB"))
    assert np.shares_memory(pil_memory.lent(source), pil_memory.lent(source))
    images, core = [source, Image.fromarray(np.asarray(source))], Image.core
    for setting, value in [("block_size", 4096), ("alignment", 128)]:
        change, before = getattr(core, f"set_{setting}"), getattr(core, f"get_{setting}")()
        request.addfinalizer(lambda change=change, before=before: change(before))
        change(value)
        images.append(source.copy())
        assert pil_memory.lent(images[-1]) is None
        assert_same_bits(on_cpu(pixel_config(), images), np.stack([expected] * len(images)))


def test_arrays_on_the_device_meet_the_checks_of_those_on_the_host(build):
    config = {"stages": [{"op": "resize", "size": 4}], "input": {"max_pixels": 1 << 21}}
    shapes = [(5, 6, 3), (0, 6, 3), (2000, 2000, 3), (1, (1 << 20) + 1, 3), (5, 6, 5), (7, 6, 3)]
    images = [np.full(shape, 9, np.uint8) for shape in shapes] + [np.ones((5, 6, 3), np.int8)]
    actual = build(config)(list(map(build.resident, images)), on_error="skip")
    expected = vispipe.Pipeline(config, "cpu")(images, on_error="skip")
    assert actual.indices == [0, 5]
    assert list(map(str, actual.errors.values())) == list(map(str, expected.errors.values()))
    assert_same_bits(values(actual), values(expected))

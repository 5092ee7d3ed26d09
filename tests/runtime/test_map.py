"""`map` loses no input, and an iterator that reuses its item gives each item's own pixels."""

import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageSequence
from support import assert_same_bits, encode, noise, pixel_config, tensor_config, values

import vispipe

FRAMES = np.stack([noise(np.random.default_rng(seed), 12, 16) for seed in range(5)])
FILES = [encode(frame, "PNG") for frame in FRAMES]


@pytest.mark.parametrize("batch_size", [1, 2, 3, 64])
@pytest.mark.parametrize("bad", [b"junk", encode(FRAMES[0], "JPEG")[:-40], None], ids=range(3))
@pytest.mark.parametrize("position", [0, 3, 5])
def test_it_raises_at_a_bad_input_after_all_that_came_before(build, batch_size, bad, position):
    pipe, rows = build(pixel_config()), []
    with pytest.raises(vispipe.InputError, match=f"^input {position}: "):
        for batch in pipe.map([*FILES[:position], bad, *FILES[position:]], batch_size):
            rows.extend(values(batch))
    assert np.array_equal(rows, list(FRAMES[:position]))
    assert (pipe.stats()["succeeded"], pipe.stats()["failed"]) == (position, 1)


def refilled(buffer, fill):
    for frame in FRAMES:
        fill(buffer, frame)
        yield buffer
    fill(buffer, FRAMES[0] * 0)


def pages(kind, **options):
    file, (first, *others) = io.BytesIO(), map(Image.fromarray, FRAMES)
    first.save(file, kind, save_all=True, append_images=others, **options)
    return ImageSequence.Iterator(Image.open(file))


def opened_and_then_edited():
    for data in FILES:
        with Image.open(io.BytesIO(data)) as image:
            yield image
            image.paste(0, (0, 0, 9, 9))


def rewrite(file, frame):
    file.seek(0)
    file.write(encode(frame, "BMP"))


def torchs_buffer():
    torch = pytest.importorskip("torch")
    return refilled(
        torch.tensor(FRAMES[0]), lambda reused, frame: reused.copy_(torch.tensor(frame))
    )


SOURCES = {
    "array": lambda: refilled(FRAMES[0].copy(), np.copyto),
    "view": lambda: (reused[:] for reused in refilled(FRAMES[0].copy(), np.copyto)),
    "torch": torchs_buffer,
    "bytearray": lambda: refilled(bytearray(), lambda reused, f: reused.__init__(encode(f, "PNG"))),
    "dict": lambda: refilled({}, lambda reused, frame: reused.update(bytes=encode(frame, "PNG"))),
    "file": lambda: refilled(io.BytesIO(), rewrite),
    "canvas": lambda: refilled(
        Image.new("RGB", (16, 12)), lambda reused, f: reused.frombytes(f.tobytes())
    ),
    "TIFF": lambda: pages("TIFF"),
    "APNG": lambda: pages("PNG"),
    "WebP": lambda: pages("WEBP", lossless=True),
    "opened": opened_and_then_edited,
}


@pytest.mark.parametrize("source", SOURCES)
def test_an_iterator_may_reuse_its_item(build, source):
    pipe = build(pixel_config())
    assert_same_bits(values(pipe(SOURCES[source]())), FRAMES)
    assert_same_bits(np.concatenate(list(map(values, pipe.map(SOURCES[source](), 2)))), FRAMES)
    assert_same_bits(np.stack(pipe.decode(SOURCES[source]()).numpy()), FRAMES)


@pytest.mark.parametrize("build", ["cuda"], indirect=True)
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_an_iterator_may_reuse_its_array_on_the_device(build, library):
    module = pytest.importorskip(library)
    upload = module.asarray if library == "cupy" else lambda x: module.tensor(x, device="cuda")
    frames = refilled(
        upload(FRAMES[0]), lambda reused, frame: reused.__setitem__(..., upload(frame))
    )
    batches = build(pixel_config()).map(frames, 2)
    assert_same_bits(np.concatenate(list(map(values, batches))), FRAMES)


def test_planes_tensors_clips_keys_and_boxes_may_be_reused_too():
    images, buffer = vispipe.Pipeline(pixel_config(), "cpu"), FRAMES[0].copy()
    planes = (vispipe.Planes(reused[..., 0]) for reused in refilled(buffer, np.copyto))
    assert_same_bits(
        values(images(planes)), values(images([vispipe.Planes(f[..., 0]) for f in FRAMES]))
    )

    tensors = vispipe.Pipeline(tensor_config([], ["row", "column", "channel"], "u8"), "cpu")
    assert_same_bits(values(tensors(refilled(buffer, np.copyto))), FRAMES)

    clips = vispipe.Pipeline(pixel_config(kind="video"), "cpu")
    for clip_of in (lambda frame: frame[None], lambda frame: [frame]):
        assert_same_bits(values(clips(map(clip_of, refilled(buffer, np.copyto)))), FRAMES)

    (batch,) = images.map(list(range(5)), key=lambda n: np.copyto(buffer, FRAMES[n]) or buffer)
    assert_same_bits(values(batch), FRAMES)

    box = np.array([0, 0, 2, 12])
    boxes = (np.add(box, [2, 0, 2, 0], out=box) for _ in range(2))
    assert_same_bits(values(images(FILES[:2], boxes=boxes))[0], FRAMES[0, :, 2:4])


def test_a_list_that_makes_its_own_items_may_reuse_them():
    class Refilled(list):
        def __iter__(self):
            return refilled(FRAMES[0].copy(), np.copyto)

    assert_same_bits(values(vispipe.Pipeline(pixel_config(), "cpu")(Refilled())), FRAMES)


@pytest.mark.parametrize("key", [None, lambda row: row["image"]])
def test_the_items_of_a_list_are_not_copied(key):
    image = np.zeros((2000, 2000, 3), np.uint8)
    pipe = vispipe.Pipeline(pixel_config({"op": "center_crop", "size": 4}), "cpu")
    decoded = pipe.decode([image] * 2)
    tracemalloc.start()
    try:
        pipe([image] * 4)
        pipe(decoded)
        list(pipe.map([{"image": image} if key else image] * 4, key=key))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < image.nbytes / 4


@pytest.mark.parametrize("kinds", ["ff", "ffa", "faf", "aff"])
def test_an_iterator_of_files_and_arrays_loses_none_before_it_fails(kinds):
    images = [np.full((2, 2, 3), number, np.uint8) for number in range(len(kinds))]
    given = [encode(x, "PNG") if kind == "f" else x for x, kind in zip(images, kinds, strict=True)]

    def failing():
        yield from given
        raise OSError("the disk has gone")

    with vispipe.Pipeline(pixel_config(), "cpu") as pipe:
        batches = pipe.map(failing(), 8)
        batch = next(batches)
        with pytest.raises(OSError, match="the disk has gone"):
            next(batches)
    assert_same_bits(values(batch), np.array(images))
    assert list(map(id, batch.sources)) == list(map(id, given))

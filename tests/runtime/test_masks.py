"""Masks go through their images' geometry, and keep their labels."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import assert_same_bits, encode, noise, opencv, pixel_config, values
from support.image_maker import png, tiff
from support.threads import LONG, held_up

import vispipe

SIZES = [(23, 31), (40, 17)]


def labelled(seed, sizes=SIZES, most=60000):
    rng = np.random.default_rng(seed)
    return [noise(rng, *size) for size in sizes], [rng.integers(0, most, size) for size in sizes]


def masks_of(batch):
    return batch.numpy()["masks"]


def plain(*stages, **output):
    config = {"stages": list(stages), "output": output}
    return vispipe.Pipeline(config, "cpu")


def by_pillow(labels, size):
    return np.asarray(Image.fromarray(labels.astype(np.int32)).resize(size[::-1], Image.NEAREST))


def by_torch(mode):
    def resize(labels, size):
        torch = pytest.importorskip("torch")
        planes = torch.tensor(labels[None, None], dtype=torch.float32)
        return torch.nn.functional.interpolate(planes, size, mode=mode)[0, 0].numpy()

    return resize


def by_opencv(labels, size):
    cv2 = opencv(4)
    return cv2.resize(labels.astype(np.int32), size[::-1], interpolation=cv2.INTER_NEAREST)


@pytest.mark.parametrize(
    ("match", "output", "oracle"),
    [
        ("pillow-13", {}, by_pillow),
        ("torchvision", {}, by_torch("nearest")),
        ("torchvision-aliased", {"mask_filter": "nearest-exact"}, by_torch("nearest-exact")),
        ("torch", {}, by_torch("nearest")),
        ("opencv", {}, by_opencv),
    ],
)
def test_labels_take_the_nearest_filter_of_the_match(build, match, output, oracle):
    images, labels = labelled(0)
    stages = [{"op": "resize", "size": [13, 37], "match": match}, {"op": "mul", "other": 2}]
    stages = [{"op": "to_float"}] * (match == "torch") + stages
    pipe = build({"stages": stages, "output": output})
    batch = pipe(images, masks=labels)
    expected = np.stack([oracle(mask, (13, 37)) for mask in labels]).astype(np.int64)
    assert_same_bits(masks_of(batch), expected)
    assert_same_bits(values(batch), values(pipe(images)))
    assert batch.splits["masks"] == [(0, 1), (1, 2)]


NEAREST = {"filter": "nearest", "match": "pillow-13"}
GEOMETRIES = {
    "letterbox": [{"op": "letterbox", "size": 28, "fill": 0, **NEAREST}],
    "crop and turn": [
        {"op": "center_crop", "size": 20},
        {"op": "turn", "degrees": 90},
        {"op": "flip"},
    ],
    "mirror": [{"op": "extend", "size": 44, "mirror": True}],
    "padding": [{"op": "pad", "multiple": 16, "align": "center"}],
    "windows": [{"op": "tiles", "size": 20, "overlap": 0.25, "overview": "first", **NEAREST}],
    "stacked tiles": [{"op": "tiles", "size": 8, "max_tiles": 6, "pad_to": 7, **NEAREST}],
    "padded quarters": [{"op": "quarters"}, {"op": "pad"}],
}


@pytest.mark.parametrize("with_boxes", [False, True])
@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("build", ["cpu", "cuda"], indirect=True)
def test_each_label_stays_with_its_pixel(build, name, with_boxes):
    _, labels = labelled(1, most=256)
    images = [np.stack([mask, mask, np.ones_like(mask)], -1).astype(np.uint8) for mask in labels]
    boxes = [[[-3, 2, 20, 20], [5, 5, 5, 5], [4, 1, 30, 22]], []] if with_boxes else None
    config = pixel_config(*GEOMETRIES[name])
    config["output"] = config["output"] | {"mask_fill": -100}
    batch = build(config)(images, on_error="skip", boxes=boxes, masks=labels)
    pixels = values(batch).astype(np.int64)
    assert batch.indices == [0, 1]
    assert_same_bits(masks_of(batch), np.where(pixels[..., 2], pixels[..., 0], -100))
    assert batch.splits["masks"] == batch.splits["pixel_values"]


def test_a_coloured_border_and_a_warp_give_the_fill():
    images, labels = labelled(2, [(10, 20)])
    (mask,) = masks_of(plain({"op": "letterbox", "size": 20})(images, masks=labels))
    assert_same_bits(mask, np.pad(labels[0], [(5, 5), (0, 0)], constant_values=255))
    warp = plain({"op": "warp", "size": [10, 20], "fill": 99})
    (mask,) = masks_of(warp(images, masks=labels, transforms=[[[1, 0, 3.2], [0, 1, 0]]]))
    assert_same_bits(mask, np.pad(labels[0][:, :-3], [(0, 0), (3, 0)], constant_values=255))
    (mask,) = masks_of(warp(images, masks=labels, boxes=[[0, 0, 10, 5]]))
    assert_same_bits(mask, labels[0][:5, :10].repeat(2, 0).repeat(2, 1))


def test_stages_for_colours_leave_the_labels_alone():
    images, labels = labelled(8, [(4, 6)])
    stages = [{"op": "channel_order", "order": "bgr"}, {"op": "grayscale"}]
    pipe = vispipe.Pipeline({"stages": stages, "input": {"order": "bgr", "layout": "chw"}}, "cpu")
    assert_same_bits(masks_of(pipe([images[0].transpose(2, 0, 1)], masks=labels))[0], labels[0])


def test_the_masks_of_patches_stay_whole():
    images, labels = labelled(3, [(8, 12), (4, 4)])
    masks = masks_of(plain({"op": "patches", "size": 4})(images, masks=labels))
    assert_same_bits(masks[0], labels[0])
    assert_same_bits(masks[1], np.pad(labels[1], [(0, 4), (0, 8)], constant_values=255))


def with_palette(labels):
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    return image


def npy(labels):
    np.save(file := io.BytesIO(), labels)
    return file.getvalue()


SMALL = np.array([[0, 7, 255], [3, 3, 200]])
FORMS = {
    "palette PNG": (SMALL, lambda x: encode(with_palette(x), "PNG", transparency=7)),
    "palette image": (SMALL, with_palette),
    "unloaded image": (SMALL, lambda x: Image.open(io.BytesIO(encode(with_palette(x), "PNG")))),
    "palette BMP": (SMALL, lambda x: encode(with_palette(x), "BMP")),
    "4-bit palette": (SMALL % 16, lambda x: encode(with_palette(x), "PNG", bits=4)),
    "grey as RGB": (SMALL, lambda x: encode(Image.fromarray(x.astype("u1")).convert("RGB"), "PNG")),
    "grey as RGBA": (SMALL, lambda x: Image.fromarray(x.astype("u1")).convert("RGBA")),
    "grey with alpha": (
        SMALL,
        lambda x: encode(Image.fromarray(x.astype("u1")).convert("LA"), "PNG"),
    ),
    "one bit": (SMALL % 2, lambda x: encode(x.astype(bool), "PNG")),
    "16-bit PNG": (SMALL * 257 + (SMALL == 0) * 300, lambda x: encode(x.astype("u2"), "PNG")),
    "16-bit TIFF": (SMALL * 3, lambda x: encode(x.astype(">u2"), "TIFF")),
    "32-bit TIFF": (SMALL * 65000 - 255, lambda x: encode(x.astype("i4"), "TIFF")),
    "npy": (SMALL - 100, npy),
    "file object": (SMALL, lambda x: io.BytesIO(encode(x.astype("u1"), "PNG"))),
    "floats": (SMALL, lambda x: x.astype("f4")),
    "channel first": (SMALL, lambda x: x[None]),
    "channel last": (SMALL, lambda x: np.asfortranarray(x[..., None])),
    "largest": (SMALL * 0 + 16_776_959, lambda x: x),
}


@pytest.mark.parametrize("form", FORMS)
def test_labels_are_kept_as_they_are_stored(form):
    labels, make = FORMS[form]
    batch = plain()([np.zeros((2, 3, 3), np.uint8)], masks=[make(labels)])
    assert_same_bits(masks_of(batch)[0], labels)


def netpbm(labels, most, bands=1):
    samples = labels.repeat(bands).astype(">u2" if most > 255 else "u1")
    return b"P%d 3 2 %d\n" % (5 if bands == 1 else 6, most) + samples.tobytes()


def in_bands(labels, dtype, bands=1):
    return np.dstack([labels] * bands).astype(dtype)


def packed_tiff(labels, bits):
    digits = labels[..., None] >> np.arange(bits)[::-1] & 1
    rows = np.packbits(digits.reshape(len(labels), -1), axis=1)
    return tiff(rows[..., None], 1, tags={256: [3], 258: [bits]})


def jpeg2000(labels, bits):
    codecs = pytest.importorskip("imagecodecs")
    return codecs.jpeg2k_encode(labels.astype("u2"), bitspersample=bits, reversible=True)


# Pillow scales, narrows or swaps the samples of these.
FILES = {
    "2-bit PNG": (SMALL % 4, lambda x: png(x[..., None], 2)),
    "4-bit PNG": (SMALL % 16, lambda x: png(x[..., None], 4)),
    "16-bit RGB PNG": (SMALL * 3, lambda x: png(in_bands(x, int, 3), 16)),
    "PGM up to 20": (SMALL % 16, lambda x: netpbm(x, 20)),
    "PGM up to 1000": (SMALL * 3, lambda x: netpbm(x, 1000)),
    "16-bit PPM": (SMALL, lambda x: netpbm(x, 65535, 3)),
    "12-bit JPEG 2000": (SMALL * 3, lambda x: jpeg2000(x, 12)),
    "4-bit TIFF": (SMALL % 16, lambda x: packed_tiff(x, 4)),
    "1-bit TIFF": (SMALL % 2, lambda x: packed_tiff(x, 1)),
    "signed 8-bit TIFF": (SMALL % 16 - 1, lambda x: tiff(in_bands(x, "i1"), 1)),
    "16-bit RGB TIFF": (SMALL, lambda x: tiff(in_bands(x, "u2", 3), 2)),
    "big-endian TIFF": (SMALL - 9, lambda x: tiff(in_bands(x, "i2"), 1, ">", deflate=True)),
    "big-endian floats": (SMALL, lambda x: tiff(in_bands(x, "f4"), 1, ">", deflate=True)),
}


@pytest.mark.parametrize("form", FILES)
def test_labels_are_not_taken_for_light(form):
    labels, make = FILES[form]
    masks = [make(labels), Image.open(io.BytesIO(make(labels)))]
    batch = plain()(np.zeros((2, 2, 3, 3), np.uint8), masks=masks)
    assert_same_bits(masks_of(batch), np.stack([labels] * 2))


def test_a_mask_whose_data_ends_early_is_not_filled():
    labels = np.full((64, 64, 1), 7)
    header = png(labels, 8)[:33]
    jpeg = encode(labels[..., 0].astype("u1"), "JPEG")
    files = [header + png(labels[:30], 8)[33:], jpeg[:-25] + jpeg[-2:]]
    masks = [*files, *(Image.open(io.BytesIO(file)) for file in files)]
    batch = plain()(np.zeros((4, 64, 64, 3), np.uint8), on_error="skip", masks=masks)
    assert ["truncated" in str(error) for error in batch.errors.values()] == [True] * 4


def test_a_row_of_grey_saved_as_rgb():
    mask = Image.fromarray(SMALL[:1].astype("u1")).convert("RGB")
    assert masks_of(plain()([mask], masks=[mask])).tolist() == [[[0, 7, 255]]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mask_is_turned_with_its_image(orientation, tmp_path):
    (image,), (labels,) = labelled(4, [(6, 9)], most=256)
    exif = Image.Exif()
    exif[274] = orientation
    mask = Image.fromarray(labels.astype(np.uint8))
    tagged = encode(mask, "PNG", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(tagged)))).astype(np.int64)
    (path := tmp_path / "image.webp").write_bytes(encode(image, "WEBP", exif=exif))
    jpeg = encode(image, "JPEG", exif=exif)
    loaded = Image.open(path)
    loaded.load()
    images = [jpeg, path, Image.open(io.BytesIO(jpeg)), loaded, encode(image, "TIFF", exif=exif)]
    masks = [labels, tagged, encode(mask, "TIFF", exif=exif), mask, encode(mask, "TIFF")]
    masks += [Image.open(io.BytesIO(file)) for file in masks[1:3]]
    batch = plain()([*images, jpeg, jpeg], masks=masks)
    assert_same_bits(masks_of(batch), np.stack([upright] * 7))
    unturned = vispipe.Pipeline(pixel_config(orientation=False), "cpu")
    assert_same_bits(masks_of(unturned([jpeg], masks=[tagged]))[0], labels)


def test_a_bad_mask_fails_its_input_alone(build, tmp_path):
    (image,), (good,) = labelled(5, [(6, 9)])
    exif = Image.Exif()
    exif[274] = 3
    bad = {
        "it has 8x6 pixels, and the image 9x6": good[:, :8],
        "a mask is turned by its image's EXIF": good.T,
        "it has colours": encode(image, "PNG"),
        "not all whole": good + np.nan,
        "label -256 is not from": good * 0 - 256,
        "label 16,776,960 is not from": good * 0 + 16_776_960,
        "shape is [2, 6, 9]": np.stack([good] * 2),
        "not an image": b"junk",
        "zero is white": tiff(in_bands(good, "u1"), 0),
        "truncated": encode(good.astype("u2"), "PNG")[:-40],
        "orientation is 3, but its image is turned by 1": encode(
            good.astype("u1"), "PNG", exif=exif
        ),
        f"its mask {tmp_path / 'absent.png'}: ": tmp_path / "absent.png",
        "it is None": None,
        "not int": 5,
    }
    pipe = build(pixel_config())
    batch = pipe(
        [image] * (len(bad) + 1) + [b"junk"], on_error="skip", masks=[*bad.values(), good, good]
    )
    for position, message in enumerate(bad):
        assert message in str(batch.errors[position])
        assert str(batch.errors[position]).startswith(f"input {position}: its mask")
    assert (batch.indices, masks_of(batch).tolist()) == ([len(bad)], [good.tolist()])
    assert len(masks_of(pipe([image], on_error="skip", masks=[None]))) == 0
    with pytest.raises(vispipe.InputError, match="its mask"):
        pipe(image, masks=good[1:])


def test_masks_in_map_and_submit_and_out(build):
    images, labels = labelled(6, [(5, 7)] * 5)
    pipe = build(pixel_config())
    reused = labels[0].copy()
    refilled = (np.copyto(reused, mask) or reused for mask in labels)
    rows = list(zip(images, labels, strict=True))
    for batches in (
        pipe.map(images, 2, masks=refilled),
        pipe.map(rows, 2, key=lambda row: row[0], masks=lambda row: row[1]),
        [pipe(np.stack(images), masks=np.stack(labels))],
    ):
        assert_same_bits(np.concatenate(list(map(masks_of, batches))), np.stack(labels))
    out = build.resident(np.zeros((6, 5, 7), np.int64))
    assert_same_bits(masks_of(pipe(images, masks=labels, out={"masks": out})), np.stack(labels))

    for has_bare_neighbour in (False, True):
        gate, _ = held_up(pipe)
        futures = [pipe.submit(image, masks=mask) for image, mask in rows]
        bare = pipe.submit(images[0], masks=None if has_bare_neighbour else [labels[0]])
        gate.open.set()
        assert_same_bits(
            np.concatenate([masks_of(f.result(LONG)) for f in futures]), np.stack(labels)
        )
        assert ("masks" in bare.result(LONG)) is not has_bare_neighbour


def test_masks_must_match_the_images_in_number_and_kind():
    images, labels = labelled(7, [(5, 7)] * 3)
    with pytest.raises(vispipe.InputError, match="masks: it has 2 entries for 3 images"):
        plain()(images, masks=labels[:2])
    batches = plain().map(images, masks=labels[:2], boxes=[[0, 0, 7, 5]] * 3)
    assert len(masks_of(next(batches))) == 2
    with pytest.raises(vispipe.InputError, match="masks: it has fewer entries"):
        next(batches)
    with pytest.raises(vispipe.InputError, match="masks: it has more entries"):
        list(plain().map(images[:2], masks=labels))
    with pytest.raises(vispipe.ConfigError, match="works on images"):
        vispipe.Pipeline(pixel_config(kind="video"), "cpu").submit(images, masks=labels)
    with pytest.raises(vispipe.ConfigError, match="needs the name 'masks'"):
        plain(name="masks")(images, masks=labels)

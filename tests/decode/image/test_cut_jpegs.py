"""JPEG files that lack data or hold too much, against Pillow."""

import io
import re

import numpy as np
import pytest
from PIL import Image, ImageFile
from support import (
    assert_same_bits,
    encode,
    jpeg_maker,
    noise,
    outcomes,
    pillow_pixels,
    pixel_config,
)

import vispipe
from vispipe.decode.image import libjpeg

RNG = np.random.default_rng(0)
PIXELS, END = noise(RNG, 40, 56), b"\xff\xd9"
INKS = Image.frombytes("CMYK", (56, 40), RNG.bytes(56 * 40 * 4))
FILES = {
    "baseline": encode(PIXELS, "JPEG"),
    "grey": encode(PIXELS[..., 0].copy(), "JPEG"),
    "restarts": encode(PIXELS, "JPEG", restart_marker_blocks=1),
    "progressive": encode(PIXELS, "JPEG", progressive=True),
    "progressive restarts": encode(PIXELS, "JPEG", progressive=True, restart_marker_blocks=4),
    "CMYK": encode(INKS, "JPEG"),
    "progressive CMYK": encode(INKS, "JPEG", progressive=True),
    "rare sampling": jpeg_maker.by_hand(np.random.default_rng(4), [(3, 1), (1, 1), (1, 1)]),
}


def with_stray_bytes(data):
    return data.replace(b"\xff\xc4", b"stray\xff\xc4", 1)


def with_odd_version(data):
    return data[:2] + jpeg_maker.segment(0xE0, b"JFIF\0\7" + bytes(8)) + data[2:]


def cuts(data):
    """The file's starts, up to points within its scans and up to each later marker."""
    first = data.index(b"\xff\xda") + 20
    markers = [match.start() for match in re.finditer(rb"\xff[\xd0-\xd7\xda\xc4]", data)]
    within = np.linspace(first, len(data) - 20, 12).astype(int).tolist()
    return [data[:at].rstrip(b"\xff") for at in within + markers if at >= first]


def without_a_cut_segment(start):
    """Pillow gives a blank image for a cut within the tables that lie between scans."""
    at = max(start.rfind(b"\xff\xc4"), start.rfind(b"\xff\xda"))
    end = at + 2 + int.from_bytes(start[at + 2 : at + 4].ljust(2, b"\xff"))
    return start[:at] if end > len(start) else start


def causes(pipe, items):
    return {str(outcome).rpartition(": ")[2] for outcome in outcomes(pipe, items)[0]}


@pytest.mark.parametrize("kind", FILES)
def test_a_cut_file_is_refused_on_every_route(build, kind, tmp_path):
    starts = cuts(FILES[kind])
    files = [start + end for start in starts for end in (END, b"")]
    # libjpeg reports only its first warning.
    files += [fault(data) for data in files for fault in (with_stray_bytes, with_odd_version)]
    (tmp_path / "cut.jpg").write_bytes(files[0])
    items = [*files, tmp_path / "cut.jpg", *(Image.open(io.BytesIO(data)) for data in files)]
    assert causes(build(pixel_config()), items) == {"the JPEG data is truncated"}


def test_the_loss_of_one_byte_is_noticed(build):
    rng = np.random.default_rng(1)
    files = [jpeg_maker.by_pillow(rng, 60)[:-3].rstrip(b"\xff") + END for _ in range(30)]
    assert causes(build(pixel_config()), files) == {"the JPEG data is truncated"}


def test_padding_does_not_hide_missing_restart_intervals(build):
    padded = FILES["restarts"][:-800] + bytes(800) + END
    assert causes(build(pixel_config()), [padded]) == {"the JPEG data is truncated"}


@pytest.mark.parametrize("kind", FILES)
def test_filling_equals_pillows(build, kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    starts = cuts(FILES[kind])
    items = [*starts, *(start + END for start in starts)]
    items += [Image.open(io.BytesIO(start)) for start in starts]
    results, _ = outcomes(build(pixel_config(truncated="fill")), items)
    for number, (result, start) in enumerate(zip(results, starts * 3, strict=True)):
        assert_same_bits(result, pillow_pixels(without_a_cut_segment(start)), number)


@pytest.mark.parametrize("truncated", ["refuse", "fill"])
def test_harmless_faults_change_nothing(build, truncated):
    rng = np.random.default_rng(2)
    files = [*FILES.values(), *(jpeg_maker.by_hand(rng, s, 20) for s in jpeg_maker.SAMPLINGS)]
    files += [data[:-2] + b"stray bytes \xff" + END for data in files]
    files += [*map(with_stray_bytes, files), *map(with_odd_version, files)]
    results, _ = outcomes(build(pixel_config(truncated=truncated)), files)
    for number, (result, data) in enumerate(zip(results, files, strict=True)):
        assert_same_bits(result, pillow_pixels(data), number)


def test_ordinary_files_and_common_faults_need_no_second_decoder(monkeypatch):
    monkeypatch.delattr(libjpeg, "_by_pillow")
    files = [data for kind, data in FILES.items() if kind != "rare sampling"]
    files.append(FILES["baseline"][:-2] + b"stray bytes " + END)
    files.append(FILES["baseline"].replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0"))
    files += map(with_stray_bytes, files[:])
    results, _ = outcomes(vispipe.Pipeline(pixel_config(), "cpu"), files)
    assert_same_bits(np.stack(results), np.stack([pillow_pixels(data) for data in files]))


def test_the_frames_of_an_mpo_and_drafts_are_checked():
    pipe, views = vispipe.Pipeline(pixel_config(), "cpu"), [Image.fromarray(PIXELS[::-1])]
    data = encode(PIXELS, "MPO", save_all=True, append_images=views)
    second = Image.open(io.BytesIO(data[:-200] + END))
    second.seek(1)
    valid = FILES["baseline"]
    cut, whole, expected = (Image.open(io.BytesIO(d)) for d in (valid[:-200] + END, valid, valid))
    for image in (cut, whole, expected):
        image.draft("RGB", (14, 10))
    first_end = data.index(END)
    items = [data[: first_end - 200] + data[first_end:], second, cut]
    assert causes(pipe, items) == {"the JPEG data is truncated"}
    assert_same_bits(outcomes(pipe, [whole])[0][0], np.asarray(expected))


def test_the_limit_on_scans(build):
    plain = encode(PIXELS[..., 0].copy(), "JPEG", progressive=True)
    last, spare = plain[plain.rindex(b"\xff\xda") : -2], 100 - plain.count(b"\xff\xda")
    most, more = (plain[:-2] + last * count + END for count in (spare, spare + 1))
    in_comment = plain[:2] + jpeg_maker.segment(0xFE, b"\xff\xda" * 200) + plain[2:]
    pipe = build(pixel_config(truncated="fill"))
    for result, data in zip(outcomes(pipe, [most, in_comment])[0], [most, plain], strict=True):
        assert_same_bits(result, pillow_pixels(data))
    items = [more, with_stray_bytes(more), Image.open(io.BytesIO(more))]
    assert causes(pipe, items) == {"the JPEG has more than 100 scans"}

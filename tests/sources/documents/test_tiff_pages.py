"""The pages of TIFFs, with the written pixels, Pillow and tifffile as the oracles."""

import io
import logging
import pickle
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps, ImageSequence
from support import assert_same_bits, on_cpu, outcomes, pixel_config
from support.document_maker import pdf, scans, tiff
from support.jobs import put, tar_of

import vispipe
from vispipe import InputError
from vispipe.decode import probe
from vispipe.decode.tiff_pages import Tiff
from vispipe.sources import entries
from vispipe.sources.reading import Request

PAGES = scans(3)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def pipe():
    with vispipe.Pipeline(pixel_config(), "cpu") as pipe:
        yield pipe


def read(pipe, data, name="a.tif"):
    """Each input's pixels or error, by its name."""
    put(".", {name: data})
    items = list(vispipe.read(name))
    return dict(zip([item.name for item in items], outcomes(pipe, items)[0], strict=True))


def assert_pages(results, expected, name="a.tif"):
    assert list(results) == [f"{name}/{n}" for n in range(len(expected))]
    for actual, pixels in zip(results.values(), expected, strict=True):
        assert not isinstance(actual, str), actual
        assert_same_bits(actual, pixels)


def written(*directories, **options):
    """A TIFF by tifffile. Each directory is its pixels and the keywords for them."""
    file = io.BytesIO()
    with pytest.importorskip("tifffile").TiffWriter(file, **options) as writer:
        for pixels, keywords in directories:
            writer.write(pixels, **{"metadata": None} | keywords)
    return file.getvalue()


def parsed(data, reads=None):
    def read_at(offset, length):
        assert 0 <= offset <= offset + length <= len(data)
        if reads is not None:
            reads.append(length)
        return data[offset : offset + length]

    return Tiff(read_at, len(data))


def link_of(data, directory):
    """Where a directory of Pillow's points to the next."""
    return directory + 2 + 12 * struct.unpack_from("<H", data, directory)[0]


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *(("RGB", name) for name in ("raw", "tiff_lzw", "tiff_adobe_deflate", "jpeg", "packbits")),
        *(("1", "group4"), ("1", "group3"), ("P", "tiff_lzw"), ("L", "raw"), ("CMYK", "raw")),
    ],
)
def test_pages_equal_pillows(pipe, mode, compression):
    pages = [Image.fromarray(page).convert(mode) for page in scans(4)]
    data = tiff(pages, compression=compression, strip_size=100)
    frames = ImageSequence.Iterator(Image.open(io.BytesIO(data)))
    assert_pages(read(pipe, data), [np.asarray(frame.convert("RGB")) for frame in frames])


@pytest.mark.parametrize("options", [{}, {"bigtiff": True}, {"byteorder": ">"}])
def test_each_page_has_its_own_layout_orientation_and_depth(pipe, options):
    deep = np.arange(35, dtype=np.uint16).reshape(5, 7) * 1000
    directories = [
        (PAGES[0], {"tile": (16, 16), "compression": "zlib", "predictor": True}),
        (PAGES[1], {"extratags": [(274, "H", 1, 6)], "rowsperstrip": 2}),
        (deep, {}),
        (PAGES[2].transpose(2, 0, 1), {"planarconfig": "separate", "photometric": "rgb"}),
    ]
    data = written(*directories, **options)
    turned = ImageOps.exif_transpose(Image.open(io.BytesIO(written(directories[1]))))
    alone = on_cpu(pixel_config(), [written(directories[2])])[0]
    assert_pages(read(pipe, data), [PAGES[0], np.asarray(turned), alone, PAGES[2]])
    page = list(vispipe.read("a.tif"))[2]
    assert_same_bits(pytest.importorskip("tifffile").imread(io.BytesIO(page.content)), deep)
    stretched = on_cpu(pixel_config(range=[0, 34000]), [page])
    assert (stretched.min(), stretched.max()) == (0, 255) and alone.max() < 255


def test_thumbnails_masks_and_pyramids_are_no_pages(pipe):
    page, other, _ = PAGES
    small = page[::2, ::2]
    reduced = small, {"subfiletype": 1}
    mask = page[..., 0] > 99, {"subfiletype": 4, "photometric": "mask"}
    old_kind = small, {"extratags": [(255, "H", 1, 2)]}
    slide = {"description": "Aperio Image Library v12", "tile": (16, 16)}
    for directories in [
        [(page, {})],
        [(page, {}), mask, reduced, old_kind],
        [reduced, (page, {})],
        [(page, {"subifds": 1}), reduced],
        [(page, slide), (small, {}), (small[::2, ::2], {"tile": (16, 16)}), reduced],
    ]:
        results = read(pipe, written(*directories))
        assert list(results) == ["a.tif"]
        assert_same_bits(results["a.tif"], page)
    data = written((page, {"subfiletype": 2}), reduced, (other, {"subifds": 1}), reduced, mask)
    assert_pages(read(pipe, data), [page, other])
    assert_pages(read(pipe, written((page, {}), (small, {}))), [page, small])


@pytest.mark.parametrize("samples", ["rgb", "keep"])
@pytest.mark.parametrize("is_large", [False, True])
def test_another_ending_loses_no_page_and_takes_no_thumbnail(samples, is_large, monkeypatch):
    page = PAGES[0]
    late = written((page[::2, ::2], {"subfiletype": 1}), (page, {}))
    bands = tiff([page[..., 0]] * 3, description="ImageJ=1.53\nimages=3\nchannels=3\n")
    put("in", {"a.jpg": tiff(PAGES[:1]), "b.png": late, "c.jpg": tiff(PAGES), "d.jpg": bands})
    if is_large:
        monkeypatch.setattr(probe, "KEPT_FILE_BYTES", 16)
    items = list(vispipe.read("in"))
    with vispipe.Pipeline(pixel_config(samples=samples), "cpu") as pipe:
        for given in (items, [pickle.loads(pickle.dumps(item.content)) for item in items]):
            one, second, several, alike = outcomes(pipe, given)[0]
            assert np.array_equal(one, page) and np.array_equal(second, page)
            assert several.startswith("in/c.jpg: the TIFF has 3 pages")
            assert alike.shape == page.shape if samples == "keep" else "has 3 pages" in alike
        if samples == "rgb":  # a plain call takes the first page
            assert_same_bits(outcomes(pipe, ["in/c.jpg"])[0][0], page)


def test_pages_that_may_be_bands_stay_together_if_samples_are_kept():
    band = PAGES[0][..., 0]
    put("in", {"bands.tif": tiff([band] * 3), "colour.tif": tiff(PAGES[:1] * 2)})
    put("in", {"sizes.tif": tiff([band, band[1:]])})
    put(".", {"a.tar": tar_of({"bands.tif": tiff([band] * 3)})})
    found = Request(["in", "a.tar"]).find("samples")
    items = list(entries.entries(found.files, found.selection))
    names = ["bands.tif", "colour.tif/0", "colour.tif/1", "sizes.tif/0", "sizes.tif/1"]
    assert [item.name for item in items[:-1]] == [f"in/{name}" for name in names]
    assert items[-1].content == tiff([band] * 3)
    assert len(list(vispipe.read("in"))) == 7


def test_a_file_of_one_page_stays_a_path_and_any_name_may_have_pages(pipe):
    put("in", {"one.tif": tiff(PAGES[:1]), "FAX": tiff(PAGES), "b.TIFF": tiff(PAGES[:2])})
    items = list(vispipe.read("in"))
    names = ["FAX/0", "FAX/1", "FAX/2", "b.TIFF/0", "b.TIFF/1", "one.tif"]
    assert [item.name for item in items] == [f"in/{name}" for name in names]
    assert items[-1].content == "in/one.tif"
    assert all(item.columns == {"folder": "in"} for item in items)


def test_the_work_is_linear_and_no_page_copies_the_file():
    def cost(count):
        data, reads = written(*[(PAGES[0], {})] * count), []
        pages = parsed(data, reads)
        assert max(len(pages.page(n)) for n in range(count)) < PAGES[0].nbytes + 400
        return len(reads), sum(reads)

    assert (np.array(cost(1000)) <= 10.1 * np.array(cost(100))).all()


def test_a_loop_ends(pipe):
    data = bytearray(tiff(PAGES))
    offsets = parsed(bytes(data)).pages
    for target in offsets:
        struct.pack_into("<I", data, link_of(data, offsets[-1]), target)
        assert_pages(read(pipe, bytes(data)), PAGES)


def test_a_damaged_page_fails_alone(pipe):
    whole = tiff(PAGES, compression="tiff_adobe_deflate")
    image = Image.open(io.BytesIO(whole))
    image.seek(1)
    for start, length in (image.tag_v2[273][0], 40), (image.tag_v2.offset + 2, 24):
        results = read(pipe, whole[:start] + b"\xff" * length + whole[start + length :])
        assert isinstance(results.pop("a.tif/1"), str)
        assert list(results) == ["a.tif/0", "a.tif/2"]
        assert_same_bits(results["a.tif/2"], PAGES[2])


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_no_cut_loses_a_page_in_silence(pipe, compression):
    data = tiff(PAGES, compression=compression)
    for length in range(5, len(data), 37):
        results = read(pipe, data[:length])
        good = {name: x for name, x in results.items() if not isinstance(x, str)}
        for name, pixels in good.items():
            assert_same_bits(pixels, PAGES[int(name.removeprefix("a.tif/"))])
        if len(results) > 1 and "a.tif" in results:
            assert f"any pages from {len(results) - 1} on are lost" in results["a.tif"]
        assert len(good) == 3 or len(good) < len(results)


def test_a_cut_names_the_pages_if_the_file_counts_them(pipe):
    data = tiff(scans(5), tiffinfo={297: (0, 5)})
    results = read(pipe, data[: parsed(data).pages[2]])
    assert results["a.tif"].endswith("truncated or damaged: the pages from 2 to 4 are lost")


@pytest.mark.parametrize("big", [False, True])
def test_any_damage_gives_pages_or_errors(big):
    rng = np.random.default_rng(7)
    whole = written(*[(page[:2, :2], {"rowsperstrip": 1}) for page in PAGES], bigtiff=big)
    made = 0
    for _ in range(600):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(4, len(data), 6)] = rng.choice([0, 1, 3, 16, 200, 255], 6)
        pages = parsed(data.tobytes())
        for number in range(len(pages.pages)):
            try:
                assert len(pages.page(number)) < 10 * len(whole)
                made += 1
            except InputError:
                pass
    assert 400 < made < 1800


def test_a_call_and_a_mapped_folder_give_the_first_page_and_say_so(pipe, caplog):
    put("in", {"a.tif": tiff(PAGES), "b.pdf": pdf(1)})
    assert_same_bits(on_cpu(pixel_config(), ["in/a.tif"])[0], PAGES[0])
    with pytest.raises(InputError, match=r"vispipe\.read gives its pages"):
        pipe("in/b.pdf")
    with caplog.at_level(logging.WARNING, "vispipe"):
        assert [list(batch.sources) for batch in pipe.map("in")] == [["in/a.tif"]]
    assert caplog.messages == [
        "1 PDF(s) are left out; vispipe.read gives every page",
        "1 TIFF(s) give only their first page; vispipe.read gives every page",
    ]

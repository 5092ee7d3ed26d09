"""Damaged or absurd tensor files, archives and names. VISPIPE_FUZZ_BATCHES makes it longer."""

import bz2
import gzip
import io
import os
import tarfile
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load, save
from support import assert_same_bits
from support.jobs import IMAGES, tar_of, zip_of

import vispipe
from vispipe.base import tensor_files
from vispipe.sources import entries, search
from vispipe.sources.data_sets import archives

SEEDS = range(int(os.environ.get("VISPIPE_FUZZ_BATCHES", 5)))
WORDS = [b"9" * 23, b"-1", b"(" * 300, b"[" * 2000, b"\xff" * 8, bytes(8), b"O", b"True", b"'"]
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def npy(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        place = rng.integers(len(data) + 1)
        word = WORDS[rng.integers(len(WORDS))] if rng.random() < 0.3 else rng.bytes(1)
        data[place : place + rng.choice([len(word), 0, len(data)], p=[0.8, 0.1, 0.1])] = word
    return bytes(data)


def members(path, data):
    path.write_bytes(data)
    return [entry.content for entry in entries.entries([str(path)], IMAGES)]


def test_tensor_files_as_numpy_writes_them():
    for array in (X, np.asfortranarray(X), X.astype(">i2"), X[0, 0, 0, ...], X[:0], X > 3):
        for version in ((1, 0), (2, 0), (3, 0)):
            loaded = tensor_files.from_bytes(npy(array, version), "a.npy")
            assert (loaded.shape, loaded.dtype.name) == (array.shape, array.dtype.name)
            assert np.array_equal(loaded, array) and loaded.flags.writeable


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("suffix", tensor_files.SUFFIXES)
def test_a_damaged_tensor_file_is_refused_or_read_as_its_library_does(suffix):
    is_npy, refused = suffix == ".npy", 0
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        for _ in range(200):
            data = damaged(rng, npy(X) if is_npy else save({"x": X}))
            try:
                loaded = tensor_files.from_bytes(data, suffix)
            except vispipe.InputError as error:
                assert type(error) is vispipe.InputError, (seed, error)
                refused += 1
            else:
                (expected,) = [np.load(io.BytesIO(data))] if is_npy else load(data).values()
                assert_same_bits(loaded, expected.astype(loaded.dtype))
    assert 0 < refused < 200 * len(SEEDS)


@pytest.mark.parametrize("shape", [(10**23, 4), (1 << 40,), (1 << 40, 0), (-1, 4), (1,) * 99])
def test_absurd_shapes(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    with pytest.raises(vispipe.InputError, match="not a readable"):
        tensor_files.from_bytes(file.getvalue() + bytes(64), "a.npy")


def test_a_tensor_file_that_shrinks_while_it_is_read(tmp_path, monkeypatch):
    path, empty = tmp_path / "a.npy", np.empty
    np.save(path, np.ones(1 << 16))
    monkeypatch.setattr(np, "empty", lambda *given: os.truncate(path, 200) or empty(*given))
    with pytest.raises(vispipe.InputError, match="cut short"):
        tensor_files.read(path)


@pytest.mark.parametrize(
    "kind",
    [
        "",
        "gz",
        "bz2",
        "xz",
        zipfile.ZIP_STORED,
        zipfile.ZIP_DEFLATED,
        zipfile.ZIP_BZIP2,
        zipfile.ZIP_LZMA,
    ],
    ids=str,
)
def test_a_damaged_archive_gives_only_members_and_input_errors(tmp_path, kind):
    files = {"a.png": b"one" * 9, "é" * 60 + ".png": b"two" * 200, "c.txt": b"3", "d.png": b"4"}
    is_zip = isinstance(kind, int)
    whole = zip_of(files, kind) if is_zip else tar_of(files, kind)
    whole = whole if kind != "" else whole[:6656]  # most of the rest is padding
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        for _ in range(40):
            items = members(tmp_path / ("a.zip" if is_zip else "a.tar"), damaged(rng, whole))
            assert items and {type(item) for item in items} <= {bytes, vispipe.InputError}, seed
            if kind != "" and all(isinstance(item, bytes) for item in items):  # it has checksums
                # Zeros over a zip's size and checksum describe an empty file, which fails later.
                assert set(items) <= {b"", *files.values()}, seed


@pytest.mark.parametrize("level", [1, 5, 9])
def test_bzip2_of_any_level(tmp_path, level):
    data = bz2.compress(tar_of({"a.png": b"1"}), level)
    assert members(tmp_path / "a.tar.bz2", data) == [b"1"]


def header(size=0, kind=tarfile.REGTYPE, **pax):
    entry = tarfile.TarInfo("b.png")
    entry.size, entry.type, entry.pax_headers = size, kind, pax
    return entry.tobuf(tarfile.PAX_FORMAT if pax else tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (header(1 << 33, tarfile.XHDTYPE), "the limit is 1,048,576"),
        (header(1 << 33, tarfile.GNUTYPE_LONGNAME), "the limit is 1,048,576"),
        (header(-512), "negative size"),
        (header(comment="x")[:1024] * 2000, "damaged"),
    ],
    ids=["pax", "long name", "negative", "chain"],
)
def test_absurd_tar_headers(tmp_path, entry, message):
    good, *_, error = members(tmp_path / "a.tar", gzip.compress(tar_of({"a.png": b"1"}) + entry))
    assert good == b"1" and message in error.cause


def test_sparse_members(tmp_path):
    def sparse(size, runs):
        pax = {"GNU.sparse.map": runs, "GNU.sparse.size": str(size)}
        return header(2, **pax) + b"xy".ljust(512, b"\0")

    data = sparse(6, "1,1,4,1") + sparse(1 << 31, "0,2") + sparse(900, "0,900")
    filled, huge, overlong, good = members(tmp_path / "a.tar", data + tar_of({"a.png": b"1"}))
    assert (filled, good) == (b"\0x\0\0y\0", b"1")
    assert "would grow" in huge.cause and "map" in overlong.cause


def test_a_folder_deeper_than_the_stack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    levels = ["d/" * depth for depth in range(1, 1101)]
    for level in levels:
        os.mkdir(level)
    os.mkfifo(file := f"{levels[-1]}a.png")
    try:
        assert search.find(["d"], "image") == search.find(["**/a.png"], "image") == [file]
    finally:  # rmtree recurses
        os.unlink(file)
        for level in reversed(levels):
            os.rmdir(level)


def test_absurd_patterns_and_ranges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("d/" * 25)
    os.mkfifo(file := "d/" * 25 + "a.png")
    assert search.find(["**/" * 25 + "a.png"], "image") == [file]
    assert search.find(["{1..1}" * 5000, "[" * 100_000], "image") == ["1" * 5000, "[" * 100_000]
    for text in ("{0..9}" * 5000, "x" * 100_000 + "{0..999999}"):
        with pytest.raises(vispipe.ConfigError, match="a range may give at most"):
            search.find([text], "image")


def test_an_exception_without_a_message_still_names_a_cause(tmp_path, monkeypatch):
    def fail(*arguments):
        raise ValueError

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.png", b"1")
    monkeypatch.setattr(archives, "read_all", fail)
    with (
        zipfile.ZipFile(tmp_path / "a.zip") as archive,
        pytest.raises(vispipe.InputError, match=r"cannot be read: ValueError\(\)"),
    ):
        archives.zip_member(archive, archive.getinfo("a.png"))
    monkeypatch.setattr(np.lib.format, "read_magic", fail)
    with pytest.raises(vispipe.InputError, match=r"file: ValueError\(\)"):
        tensor_files.from_bytes(b"", "a.npy")

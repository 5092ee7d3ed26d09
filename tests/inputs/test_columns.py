"""A pyarrow column as a sequence of inputs, and rows of any kind through `key`."""

import operator

import numpy as np
import pytest
from support import assert_same_bits, encode, jpeg_maker, on_cpu, pixel_config, values

import vispipe
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings
from vispipe.config.model import Input
from vispipe.decode.probe import probe
from vispipe.inputs.columns import Column

SMALL = pixel_config({"op": "resize", "size": [8, 8]})
KINDS = ["JPEG", "PNG", "JPEG", "WEBP", "JPEG", "JPEG"]
FILES = [encode(jpeg_maker.PHOTO[: 20 + n, 9 * n :][:, :30], kind) for n, kind in enumerate(KINDS)]


@pytest.fixture
def arrow():
    return pytest.importorskip("pyarrow")


def forms(arrow, files):
    stored = [{"bytes": data, "path": None} for data in files]
    for kind in (arrow.binary(), arrow.large_binary(), arrow.binary_view()):
        yield arrow.array([b"before", *files, b"after"], kind)[1:-1]
    yield arrow.chunked_array([files[:1], [], files[1:]], arrow.binary())
    yield arrow.table({"image": [stored[0], *stored]}).slice(1)["image"]
    yield arrow.array(files).dictionary_encode()
    yield list(arrow.array(files))


def test_every_form_equals_a_list(build, arrow):
    pipe, expected = build(SMALL), on_cpu(SMALL, FILES)
    for column in forms(arrow, FILES):
        assert_same_bits(values(pipe(column)), expected)
        assert_same_bits(np.concatenate([values(b) for b in pipe.map(column, 4)]), expected)
        assert len(pipe.shapes(column)) == len(FILES)


def test_the_table_keeps_the_files_that_it_points_into(arrow):
    """A column of a dictionary makes new bytes each time that a row is read."""
    column = Column(arrow.array(FILES).dictionary_encode())
    table = probe(column, Input(), Workers(1), Timings())
    kept = list(table.contents)
    assert kept == FILES
    assert all(map(operator.is_, kept, table.contents))
    assert table.span[:, 0].tolist() == [np.frombuffer(data, "u1").ctypes.data for data in kept]


def test_bad_rows_fail_alone(build, arrow, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(FILES[0])
    pipe = build(SMALL)
    for column in forms(arrow, [b"", FILES[0], FILES[0][:200], FILES[1]]):
        batch = pipe(column, on_error="skip")
        assert (batch.indices, batch.errors[0].cause) == ([1, 3], "the file is empty")
    rows = [{"bytes": None, "path": str(path)}, None, {"bytes": b"junk", "path": "b.jpg"}]
    (batch,) = pipe.map(arrow.array(rows), on_error="skip")
    assert (batch.sources, str(batch.errors[2])[:6]) == (rows[:1], "b.jpg:")
    assert pipe(arrow.array([str(path)])).indices == [0]
    assert list(pipe.map(arrow.array([], arrow.binary()))) == []


def test_an_unknown_field_is_refused(arrow):
    column = arrow.array([{"bytes": FILES[0], "rotate": 90}])
    with pytest.raises(vispipe.InputError, match="unknown key 'rotate'"):
        vispipe.Pipeline(SMALL, "cpu")(column)


def test_the_gpu_makes_no_object_of_a_row(kernels, arrow, monkeypatch):
    files, read = FILES[:3] * 9, Column.__getitem__

    def slices_only(column, index):
        assert isinstance(index, slice) or len(column) == 0
        return read(column, index)

    with monkeypatch.context() as patch:
        patch.setattr(Column, "__getitem__", slices_only)
        patch.delattr(Column, "__iter__")  # iteration then asks for each row
        pipe, column = kernels(SMALL), arrow.array([{"bytes": data} for data in files])
        batches = [pipe(column), *pipe.map(column, 20)]
    assert [len(batch.indices) for batch in batches] == [27, 20, 7]
    assert batches[2].sources == [{"bytes": data} for data in files[20:]]


def test_map_carries_rows_along(build):
    rows = [{"id": n, "image": data} for n, data in enumerate([*FILES, b"junk", FILES[0]])]
    batches = list(build(SMALL).map(iter(rows), 3, "skip", key=lambda row: row["image"]))
    assert [[row["id"] for row in b.sources] for b in batches] == [[0, 1, 2], [3, 4, 5], [7]]
    assert (batches[2].sources[0] is rows[7], list(batches[2].errors)) == (True, [6])
    assert_same_bits(values(batches[1]), on_cpu(SMALL, FILES[3:]))


def test_a_key_that_fails_ends_the_map_after_the_rows_before_it():
    pipe, seen = vispipe.Pipeline(SMALL, "cpu"), []
    with pytest.raises(KeyError, match="image"):
        for batch in pipe.map([{"image": FILES[0]}, {}], key=lambda row: row["image"]):
            seen += batch.indices
    assert seen == [0]
    with pytest.raises(vispipe.ConfigError, match="key must be a function"):
        pipe.map([], key="image")


def test_a_call_and_a_request_have_sources_too():
    pipe = vispipe.Pipeline(SMALL, "cpu")
    assert pipe([b"junk", *FILES], on_error="skip").sources == FILES
    assert [future.result().sources for future in list(map(pipe.submit, FILES))] == [
        [data] for data in FILES
    ]

"""Parquet and Arrow files as inputs, with Pillow and the rows that were written as the oracles."""

import datetime as dt
import io
import json
import os
import shutil
import sys
import uuid
from decimal import Decimal

import numpy as np
import pytest
from safetensors.numpy import save
from support import assert_same_bits, on_cpu, pillow_pixels
from support.jobs import (
    IMAGES,
    PIXELS,
    keep_lines,
    labels,
    lines,
    pictures,
    put,
    results,
    sources,
    table_of,
    tar_of,
    zip_of,
)
from support.servers import web_server

import vispipe
from vispipe.base.errors import ResourceError
from vispipe.sources import entries, search, streams
from vispipe.sources.remote import retries
from vispipe.sources.selection import Span
from vispipe.sources.tables import columnar

pa = pytest.importorskip("pyarrow")
FILES = pictures(5)
DATA, PATHS = list(FILES.values()), [f"images/{name}" for name in FILES]
KINDS = ["parquet", "file", "stream"]
LAYOUTS = {
    "binary": pa.array(DATA),
    "large_binary": pa.array(DATA, pa.large_binary()),
    "binary_view": pa.array(DATA, pa.binary_view()),
    "binary dictionary": pa.array(DATA).dictionary_encode(),
    "string": pa.array(PATHS),
    "large_string": pa.array(PATHS, pa.large_string()),
    "string_view": pa.array(PATHS, pa.string_view()),
    "string dictionary": pa.array(PATHS).dictionary_encode(),
    "struct": pa.array([{"bytes": data, "path": "gone.png"} for data in DATA]),
    "struct of paths": pa.array([{"bytes": None, "path": path} for path in PATHS]),
    "struct of both": pa.array(
        [{"bytes": DATA[n] if n % 2 else None, "path": PATHS[n]} for n in range(5)]
    ),
}


@pytest.fixture
def run(cli, tmp_path):
    put(tmp_path, {"c.toml": PIXELS})
    put(tmp_path / "set/images", FILES)
    return lambda *more: cli("run", "c.toml", "-o", "out", "--device", "cpu", "--overwrite", *more)


def assert_holds(images):
    stored = list(vispipe.read_output("out"))
    for (_, tensors), data in zip(stored, images, strict=True):
        assert_same_bits(tensors["pixel_values"][0], pillow_pixels(data))


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_to_store_an_image(run, kind):
    for layout, column in LAYOUTS.items():
        if kind == "parquet" and "view" in layout and int(pa.__version__.split(".")[0]) < 21:
            continue  # it cannot write them
        columns = {"id": list("abcde"), "x": column, "label": range(5)}
        put("set", {"t.parquet": table_of(columns, kind, 2)})
        assert run("set/t.parquet", "--keep", "label,id")[0] == 0, layout
        assert sources("out") == [f"set/t.parquet/{n}" for n in range(5)]
        assert_holds(DATA)
        kept = [columns for *_, columns in vispipe.read_output("out", columns=True)]
        assert kept == [{"label": n, "id": "abcde"[n]} for n in range(5)]


def test_a_bad_row_fails_alone_and_keeps_its_label(run):
    cells = [None, {}, {"bytes": b""}, {"bytes": b"text"}, {"path": "gone.png"}, {"path": "x:y\0"}]
    cells += [{"path": "nonesuch://a"}, {"bytes": DATA[0]}]
    put("set", {"t.parquet": table_of({"image": cells, "id": range(8)})})
    code, _, err = run("set/t.parquet", "--keep", "id")
    assert (code, "set/t.parquet/0: the row has no input" in err) == (1, True)
    causes = ["null", "null", "empty", "not an image", "(set/gone.png)", "null byte", "nonesuch"]
    for line, cause in zip(lines("out")[:-1], causes, strict=True):
        assert cause in line["error"]
    assert labels("out") == [{"id": n} for n in range(8)]
    assert_holds(DATA[:1])


def test_a_relative_path_is_beside_the_table_or_else_here(run, tmp_path):
    put(tmp_path, {"here.png": DATA[1], PATHS[2]: DATA[0]})
    paths = [PATHS[0], "here.png", PATHS[2], f"file://{tmp_path}/set/{PATHS[3]}"]
    put("set", {"t.parquet": table_of({"path": paths})})
    assert (run("set/t.parquet")[0], "ambiguous" in lines("out")[2]["error"]) == (1, True)
    assert_holds([DATA[0], DATA[1], DATA[3]])


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"a": DATA, "b": DATA, "c": PATHS}, [], "t.parquet: give --column, since the inputs may"),
        ({"a": PATHS, "b": PATHS, "c": list("abcde")}, [], "in any of a, b\n"),
        ({"a": range(5)}, [], "no column holds bytes or paths; there are a"),
        ({"image": DATA}, ["--column", "imag"], "did you mean 'image'?"),
        ({"a": range(5), "b": DATA}, ["--column", "a"], "'a' holds int64"),
        ({"a": DATA, "label": range(5)}, ["--keep", "labl"], "did you mean 'label'?"),
    ],
)
def test_a_wrong_choice_of_columns_starts_no_job(run, columns, flags, message):
    put(".", {"t.parquet": table_of(columns)})
    code, _, err = run("t.parquet", *flags)
    assert (code, message in err, os.path.exists("out")) == (2, True, False), err


def test_flags_with_nothing_to_act_on_and_a_missing_package(run, monkeypatch):
    for flag in ("--column", "--keep"):
        code, _, err = run("set/images", flag, "a")
        assert (code, f"{flag} is for" in err) == (2, True)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    code, _, err = run("t.parquet")
    assert (code, "pip install pyarrow" in err) == (2, True)


def test_tables_with_differing_schemas(run):
    twice = pa.Table.from_arrays([DATA[:1]] * 2, ["x", "x"])
    table_files = {
        "a.parquet": table_of({"image": DATA[:1], "mask": DATA[1:2]}),
        "b.arrow": table_of({"id": ["b"], "image": [{"bytes": DATA[1]}]}, "stream"),
        "c.parquet": table_of({"x": DATA[:1], "id": [3]}),
        "d.parquet": table_of({"image": pa.array([], pa.binary())}),
        "e.feather": table_of({"image": DATA[2:3], "id": [5]}, "file"),
    }
    put("many", table_files | {"_SUCCESS": b""})
    code, _, err = run("many", "--column", "image", "--keep", "id")
    assert (code, "many/a.parquet has no column 'id'" in err) == (1, True)
    assert [columns for *_, columns in vispipe.read_output("out", columns=True)] == [
        {"id": value} for value in (None, "b", 5)
    ]
    errors = {line["source"]: line["error"] for line in lines("out") if "error" in line}
    assert errors == {
        "many/c.parquet": "unknown column 'image'; choose from x, id",
        "many/d.parquet": "the table has no rows",
    }
    assert_holds(DATA[:3])
    shutil.rmtree("out")
    put(".", {"twice.arrow": table_of(twice, "file")})
    assert (run("twice.arrow")[0], "several columns" in lines("out")[0]["error"]) == (1, True)


def test_tables_beside_other_inputs_are_only_their_index(run):
    put("d", {"0.parquet/part.parquet": b"", "1.parquet": b""})
    for given in ("d", "d/*", "d/*.parquet"):
        assert search.find_any([given], "image") == ["d/0.parquet/part.parquet", "d/1.parquet"]
    put("d", {"1.tar": tar_of(FILES)})
    assert search.find_any(["d"], "image") == search.find_any(["d/*"], "image") == ["d/1.tar"]
    assert search.find_any(["d/1*.parquet"] * 2, "image") == ["d/1.parquet"]


@pytest.mark.parametrize("layout", ["binary", "string", "struct of both"])
def test_a_column_of_lists_from_every_line_of_the_manifest(run, cli, layout):
    column = pa.ListArray.from_arrays([0, 2, 2, 5], LAYOUTS[layout])
    put("set", {"t.parquet": table_of({"id": list("abc"), "images": column}, rows=2)})
    arguments = ["run", "c.toml", "set/t.parquet", "--keep", "id", "--batch-size", 2, "-o", "out"]
    for count in range(7):
        assert cli(*arguments, "--resume", "--device", "cpu")[0] == 1
        assert [name[14:] for name in sources("out")] == ["0/0", "0/1", "1", "2/0", "2/1", "2/2"]
        assert [columns["id"] for columns in labels("out")] == list("aabccc")
        assert_holds(DATA)
        keep_lines("out", count)


def test_paths_into_a_zip(run):
    pytest.importorskip("fsspec")
    put("set", {"all.zip": zip_of(dict(zip(PATHS, DATA, strict=True)))})
    paths = [f"zip://{path}::all.zip" for path in [*PATHS, "gone.png"]]
    put("set", {"t.parquet": table_of({"image": [{"path": path} for path in paths]})})
    assert (run("set/t.parquet")[0], "no such member" in lines("out")[5]["error"]) == (1, True)
    assert_holds(DATA)
    for given, count in {PATHS[0]: 1, "images": 5, "": 5, "*/000[01].png": 2}.items():
        assert run(f"zip://{given}::set/all.zip")[0] == 0
        assert sources("out") == [f"zip://{path}::set/all.zip" for path in PATHS[:count]]
        assert_holds(DATA[:count])


def test_a_saved_data_set_gives_each_row_once(run):
    names = ["cache-0a1b.arrow", "data-00000-of-00001.arrow", "data-00001-of-00002.arrow"]
    put("d/train", dict.fromkeys(names, b""))
    put("d/train", {"state.json": json.dumps({"_data_files": [{"filename": names[1]}]})})
    put("d/hub", dict.fromkeys([names[0], "x-test.arrow"], b""))
    for given in ("d", "d/*/*", "d/**/*.arrow"):
        assert search.find_any([given], "image") == ["d/hub/x-test.arrow", f"d/train/{names[1]}"]
    assert search.find_any(["d/train/cache*"], "image") == [f"d/train/{names[0]}"]


def test_values_that_json_lacks_come_back(run):
    moment = dt.datetime(2024, 2, 29, 1, 2, 3, 4)
    values = {
        "bytes": b"\0\xff",
        "text": '"é\n\u2028',
        "big": pa.scalar(2**64 - 1, pa.uint64()),
        "infinite": -np.inf,
        "flag": True,
        "null": None,
        "naive": moment,
        "zoned": pa.scalar(moment.replace(tzinfo=dt.UTC), pa.timestamp("ns", "+05:30")),
        "date": moment.date(),
        "time": moment.time(),
        "duration": dt.timedelta(-1, 2, 3),
        "decimal": Decimal("12345678901234567890.120"),
        "nested": [{"$bytes": "mine", "$": [b"a", None], "box": [0.1, np.inf]}],
    }
    columns = {name: pa.repeat(value, 1) for name, value in values.items()}
    columns["uuid"] = pa.array([uuid.UUID(int=7).bytes], pa.uuid())
    expected = {name: column[0].as_py() for name, column in columns.items()}
    columns["map"], expected["map"] = pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())), [[1, 2]]
    for name, kind in {"fine": np.datetime64, "short": np.timedelta64}.items():
        expected[name] = kind(1_700_000_000_123_456_789, "ns")
        columns[name] = np.array([expected[name]])
    put(".", {"t.parquet": table_of(columns | {"nan": [np.nan], "x": DATA[:1]})})
    assert run("t.parquet", "--column", "x", "--keep", ",".join(columns), "--keep", "nan")[0] == 0
    ((*_, kept),) = vispipe.read_output("out", columns=True)
    assert np.isnan(kept.pop("nan")) and kept == expected
    assert kept["zoned"].utcoffset() == dt.timedelta(hours=5.5)
    with open("out/manifest.jsonl") as manifest:
        json.load(manifest, parse_constant=pytest.fail)


def test_a_value_that_python_lacks_fails_its_row(run):
    put(".", {"t.parquet": table_of({"x": DATA[:2], "day": pa.array([1 << 30, 0], pa.date32())})})
    assert (run("t.parquet", "--keep", "day")[0], "'day'" in lines("out")[0]["error"]) == (1, True)
    assert_holds(DATA[1:2])


def test_damage_costs_its_row_group_and_no_other_column_is_read(run):
    columns = {"x": DATA, "other": [f"unwanted {n}" for n in range(5)]}
    data = table_of(columns, rows=2, compression="none", write_page_checksum=True)
    put(".", {"t.parquet": data.replace(DATA[2], DATA[2][::-1]).replace(b"wanted", b"WANTED")})
    assert run("t.parquet")[0] == 1
    assert ["damaged" in line.get("error", "") for line in lines("out")] == [0, 0, 1, 1, 0]
    assert_holds([*DATA[:2], DATA[4]])


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_table_gives_every_row_or_says_that_it_cannot(tmp_path, kind):
    whole = table_of({"x": LAYOUTS["struct"], "id": LAYOUTS["string dictionary"]}, kind, 2)
    rng, path, faults = np.random.default_rng(0), tmp_path / "t.arrow", 0
    for _ in range(60 * int(os.environ.get("VISPIPE_FUZZ_BATCHES", 5))):
        data = bytearray(whole if rng.random() < 0.9 else whole[: rng.integers(len(whole)) | 1])
        data[rng.integers(len(data))] = rng.integers(256)
        path.write_bytes(data)
        inputs = entries.listed(
            [str(path)], IMAGES._replace(keep=("id",)), retries.RetryPolicy(0, True)
        )
        names = [entry.name.removeprefix(str(path)) for entry in inputs]
        faults += (is_cut := names[-1] == "")
        assert names == [f"/{n}" for n in range(len(names) - 1 if is_cut else 5)] + [""] * is_cut
    assert faults > 10


@pytest.mark.parametrize("kind", KINDS)
def test_any_span_gives_its_own_rows(tmp_path, kind):
    rng, path = np.random.default_rng(0), str(tmp_path / "t.arrow")
    cells = [b"%d" % n for n in range(300)]
    for rows in (1, 64, 100, 300):
        put(".", {path: table_of({"x": cells}, kind, rows)})
        for start, stop in [
            (0, 300),
            (300, None),
            *np.sort(rng.choice(301, (6, 2), False)).tolist(),
        ]:
            inputs = entries.listed([path], IMAGES, retries.RetryPolicy(), Span(start, stop))
            assert [(e.name, e.content) for e in inputs] == [
                (f"{path}/{n}", cells[n]) for n in range(300)
            ][start:stop]


@pytest.mark.parametrize("distinct", [16_000, 1])
def test_a_huge_row_group_is_read_a_little_at_a_time(tmp_path, monkeypatch, distinct):
    monkeypatch.setattr(columnar, "_PIECES_AHEAD", 2)
    rng, path = np.random.default_rng(0), str(tmp_path / "t.parquet")
    cells = [rng.bytes(4000) for _ in range(distinct)] * (16_000 // distinct)
    put(".", {path: table_of({"x": cells}, compression="none", write_batch_size=64)})
    before, most = pa.total_allocated_bytes(), 0
    for entry, cell in zip(entries.entries([path], IMAGES), cells, strict=True):
        most = max(most, pa.total_allocated_bytes() - before)
        assert entry.content == cell
    assert 0 < most < sum(map(len, cells)) / 4


def test_a_remote_table_is_read_in_part_and_again_after_a_transient_error(run, monkeypatch):
    system, folder = pytest.importorskip("fsspec").filesystem("memory"), f"memory://{uuid.uuid4()}"
    clutter = [os.urandom(1 << 20) for _ in DATA]
    table = table_of({"x": LAYOUTS["struct of both"], "id": range(5), "big": clutter}, rows=2)
    system.pipe({f"{folder}/{k}": v for k, v in zip([*PATHS, "t.pq"], [*DATA, table], strict=True)})
    readinto, sizes = streams._Guarded.readinto, []

    def failing(file, buffer):
        sizes.append(len(buffer) * file.source.endswith("t.pq"))
        if sizes[-1] and 3 << 20 < file.file.tell() < 5 << 20 and not failures:
            failures.append(ResourceError("the transfer broke off"))
            raise failures[0]
        return readinto(file, buffer)

    failures = []
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    monkeypatch.setattr(streams._Guarded, "readinto", failing)
    assert run(f"{folder}/t.pq", "--column", "x", "--keep", "id")[0] == 0
    assert (len(failures), labels("out")) == (1, [{"id": n} for n in range(5)])
    assert sum(size for size in sizes if size < 1 << 20) == sum(sizes) < len(table) / 2
    assert_holds(DATA)


def test_a_table_and_its_images_on_the_web(run, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with web_server() as web:
        cells = [f"{web.url}/d/{PATHS[0]}", None, *PATHS[1:]]
        web.files |= {f"/d/{path}": data for path, data in zip(PATHS, DATA, strict=True)}
        web.files["/d/t.parquet?key=a/b"] = table_of({"url": cells, "text": list("abcdef")})
        assert run(f"{web.url}/d/t.parquet?key=a/b")[0] == 1
    assert len(web.requests) == 6
    assert_holds(DATA)


def test_tensors_in_a_table(cli):
    x = np.arange(192, dtype=np.float32).reshape(3, 64)
    np.save(file := io.BytesIO(), x)
    put(".", {"t.parquet": table_of({"x": [file.getvalue(), save({"x": x}), b"text"]})})
    assert cli("run", "projection", "t.parquet", "-o", "out", "--device", "cpu")[0] == 1
    a, b, c = (output for _, output in results("out"))
    assert_same_bits(np.concatenate([a["features"], b["features"]]), on_cpu("projection", [x, x]))
    assert c.startswith("not a readable")


def test_stats_are_those_of_the_files(run, cli):
    put(".", {"t.parquet": table_of({"mask": DATA[:1] * 5, "image": DATA})})
    of_files = cli("stats", "c.toml", "set/images", "--json")[:2]
    assert cli("stats", "c.toml", "t.parquet", "--column", "image", "--json")[:2] == of_files
    assert (of_files[0], cli("stats", "c.toml", "t.parquet")[0]) == (0, 2)

"""What `vispipe infer` stores: its columns and their types, as each reader sees them."""

import datetime
import decimal
import json
import os
import sys
import threading
from pathlib import Path

import pytest
from support.inference import corner, files_of, function, pq, rows_of, summary
from support.jobs import data_sets, pictures, put, snapshot, table_of, tar_of

import vispipe
from vispipe.jobs.writer import BatchWriter

pa = pytest.importorskip("pyarrow")
FILES = pictures(10, bad=[3])
GOOD = {name: data for name, data in FILES.items() if data != b"text"}


@pytest.fixture(autouse=True)
def a_file_for_each_batch(cli, monkeypatch):
    monkeypatch.setattr("vispipe.jobs.outputs.result_store.MAX_FILE_BYTES", 1)
    put("in", FILES)


def schema():
    return pq.read_schema(files_of("out")[0])


def test_every_reader_gets_a_row_for_each_success_in_order(cli, monkeypatch):
    report = summary(cli, *function(monkeypatch), "in", "--keep", "folder", "-o", "out", code=1)
    expected = [
        {"source": f"in/{name}", "folder": "in", "corner": corner(data)}
        for name, data in GOOD.items()
    ]
    assert rows_of("out") == expected
    assert (report["succeeded"], report["shards"], report["results"]) == (9, 3, "out/results")
    assert schema().types == [pa.string(), pa.string(), pa.list_(pa.float32(), 3)]
    job = json.loads(Path("out/job.json").read_text())
    assert (job["format_version"], schema().metadata[b"vispipe_format_version"]) == (2, b"2")
    assert schema().metadata[b"vispipe_model_fingerprint"].decode() == job["model"]["fingerprint"]
    with pytest.raises(vispipe.Error, match=r"read_table\('out/results'\)"):
        vispipe.read_output("out")

    frame = pytest.importorskip("pandas").read_parquet("out/results")
    assert list(frame["source"]) == [row["source"] for row in expected]
    query = pytest.importorskip("duckdb").sql("select * from 'out/results/*.parquet'")
    assert [(*row[:2], list(row[2])) for row in query.fetchall()] == [
        tuple(row.values()) for row in expected
    ]


def test_kept_columns_have_their_tables_types(cli, monkeypatch):
    columns = {
        "small": pa.array([None, None, None, None, 5], pa.int8()),
        "large": pa.array([2**64 - 1] * 5, pa.uint64()),
        "kind": pa.array("abcab").dictionary_encode(),
        "when": pa.array([datetime.datetime(2024, 2, 29)] * 5, pa.timestamp("ms", "UTC")),
        "price": pa.array([decimal.Decimal("1.50")] * 5, pa.decimal128(9, 2)),
        "box": pa.array([{"x": 1, "tags": []}] * 4 + [{"x": None, "tags": ["a"]}]),
        "vector": pa.array([[1, 2]] * 5, pa.list_(pa.float32(), 2)),
        "pairs": pa.array([[("a", 1)]] * 5, pa.map_(pa.string(), pa.int32())),
    }
    put(".", {"t.parquet": table_of({"image": list(GOOD.values())[:5], **columns})})
    arguments = ["t.parquet", "--keep", ",".join(columns), "--column", "image", "-o", "out"]
    summary(cli, *function(monkeypatch), *arguments, code=0)
    rows_of("out")
    actual = pq.read_table("out/results", columns=list(columns))
    expected = pq.read_table("t.parquet", columns=list(columns))
    assert (actual.schema, actual.to_pylist()) == (expected.schema, expected.to_pylist())


@pytest.mark.parametrize(
    ("later", "kind", "expected"),
    [
        ([1] * 4 + [2], pa.int64(), [1] * 4 + [2]),
        ([1] * 4 + [2.5], pa.float64(), [1] * 4 + [2.5]),
        ([1] * 4 + ["é"], pa.string(), ["1"] * 4 + ["é"]),
        ([1, "a", True, [2], 10**30], pa.string(), ["1", "a", "true", "[2]", str(10**30)]),
        ([{"a": 1}] * 4 + [{"b": 2}], pa.string(), ['{"a": 1}'] * 4 + ['{"b": 2}']),
        ([[]] * 4 + [["a"]], pa.list_(pa.string()), [[]] * 4 + [["a"]]),
    ],
)
def test_a_kept_column_takes_a_type_that_holds_all_values(cli, monkeypatch, later, kind, expected):
    rows = [{"file": "in/0000.png", "id": value} for value in later]
    put(".", {"t.jsonl": "\n".join(map(json.dumps, rows))})
    summary(cli, *function(monkeypatch), "in", "t.jsonl", "--keep", "id", "-o", "out")
    assert [row["id"] for row in rows_of("out")] == [None] * 9 + expected
    assert schema().field("id").type == kind


@pytest.mark.parametrize(
    ("first", "later", "kind", "expected"),
    [
        ("[]", "['cat']", pa.list_(pa.string()), ([], ["cat"])),
        ("None", "1.5", pa.float64(), (None, 1.5)),
        ("0", "1.5", pa.float64(), (0, 1.5)),
        ("{}", "{'a': np.ones((1, 2), 'i4')}", None, (None, {"a": [[1, 1]]})),
        ("{'a': 1}", "{'b': 'x'}", None, ({"a": 1, "b": None}, {"a": None, "b": "x"})),
        ("np.ones((0, 2), 'f2')", "np.eye(2, dtype='f2')", None, ([], [[1, 0], [0, 1]])),
        ("np.ones((2, 0), 'u1')", "np.ones((1, 1), 'u1')", None, ([[], []], [[1]])),
        ("np.float32(1)", "np.float32(2)", pa.float32(), (1, 2)),
        ("'\\udcff'", "'a'", pa.string(), ("\\udcff", "a")),
    ],
)
def test_the_first_batch_need_not_show_an_outputs_type(
    cli, monkeypatch, first, later, kind, expected
):
    body = f"return [{first} if len(pixels) == 3 else {later}] * len(pixels)"
    summary(cli, *function(monkeypatch, body), "in", "-o", "out")
    assert [row["output"] for row in rows_of("out")] == [expected[0]] * 3 + [expected[1]] * 6
    assert kind in (None, schema().field("output").type)


def test_arrays_of_every_type_and_shape(cli, monkeypatch):
    body = """import ml_dtypes; n = len(pixels); return {
        "half": np.full((n, 2), 1.5, ml_dtypes.bfloat16),
        "eighth": np.full(n, 0.5, ml_dtypes.float8_e4m3fn),
        "flag": np.ones(n, bool),
        "grid": np.broadcast_to(np.arange(6, dtype="i2").reshape(3, 2).T, (n, 2, 3)),
        "word": np.array(["a"] * n),
        "none": np.ones((n, 0), "u1"),
        "varying": np.ones((n, n), "u1"),
    }"""
    summary(cli, *function(monkeypatch, body), "in", "-o", "out")
    assert list(rows_of("out")[-1].values())[1:] == [
        *([1.5, 1.5], 0.5, True, [[0, 2, 4], [1, 3, 5]], "a", [], [1, 1])
    ]
    assert schema().types[1:] == [
        *(pa.list_(pa.float32(), 2), pa.float32(), pa.bool_()),
        *(pa.list_(pa.list_(pa.int16(), 3), 2), pa.string(), *[pa.list_(pa.uint8())] * 2),
    ]


def test_an_output_for_each_tile_is_a_list_even_if_the_first_images_have_one(cli, monkeypatch):
    arguments = function(monkeypatch, "return np.ones((len(pixels), 2), 'f4')")
    put(".", {"corner.toml": 'stages = [{ op = "tiles", size = 32, overlap = 0.0 }]'})
    put("tiled", pictures(4, side=(32, 33)) | {"z.png": pictures(1, side=(64, 65))["0000.png"]})
    summary(cli, *arguments, "tiled", "-o", "out", code=0)
    assert [row["output"] for row in rows_of("out")] == [[[1, 1]]] * 4 + [[[1, 1]] * 4]
    assert schema().field("output").type == pa.list_(pa.list_(pa.float32(), 2))


def test_classes_for_each_tile_are_stored_and_give_no_accuracy(cli, monkeypatch):
    arguments = function(monkeypatch, "return np.tile([0.0, 1.0], (len(pixels), 1))")
    put(".", {"corner.toml": 'stages = [{ op = "tiles", size = 32, overlap = 0.0 }]'})
    put("1", pictures(4, side=(32, 33)) | {"z.png": pictures(1, side=(64, 65))["0000.png"]})
    options = ["--task", "classify", "--label", "folder", "--json"]
    code, out, err = cli("infer", *arguments, "1", "-o", "out", *options)
    assert (code, "classifies each tile" in err) == (0, True)
    assert "accuracy" not in json.loads(out)
    assert [row["classes"] for row in rows_of("out")] == [[[1, 0]]] * 4 + [[[1, 0]] * 4]


def test_its_own_results_are_no_input_though_a_shell_names_them(cli, monkeypatch):
    arguments = [*function(monkeypatch), "in", "-o", "out"]
    summary(cli, *arguments)
    rows = rows_of("out")
    summary(cli, *arguments, *files_of("out"), "out/job.json", "--resume")
    assert rows_of("out") == rows
    # Another job takes them as a table whose column `source` names files.
    summary(cli, *function(monkeypatch), *files_of("out"), "-o", "other", code=0)
    assert len(rows_of("other")) == len(rows)


def test_a_model_may_reuse_its_memory(cli, monkeypatch):
    body = """kept = vars(model).setdefault("kept", np.zeros((4, 3), "f4"))[: len(pixels)]
    kept[:] = pixels[:, 0, 0]
    return kept"""

    def add_part(writer, *details, real=BatchWriter._add_parts):
        with late:
            return real(writer, *details)

    def write(writer, *details, real=BatchWriter._write):
        with late:
            return real(writer, *details)

    late = threading.Lock()  # no batch is stored until the model has had them all
    monkeypatch.setattr(BatchWriter, "_add_parts", add_part)
    monkeypatch.setattr(BatchWriter, "_write", write)
    summary(cli, *function(monkeypatch, body), "in", "-o", "out")
    assert [row["output"] for row in rows_of("out")] == list(map(corner, GOOD.values()))


@pytest.mark.parametrize(
    ("body", "message", "kept"),
    [
        ("return [1 if len(pixels) == 3 else 'a'] * len(pixels)", "int64 is followed by string", 3),
        ("return {str(len(pixels)): pixels[:, 0, 0]}", "the same outputs for every batch", 3),
        ("return [object()] * len(pixels)", "'output' cannot be stored", 0),
        ("return np.ones(len(pixels), complex)", "'output' cannot be stored", 0),
        ("return {'Source': pixels}", "give that output another name", 0),
    ],
)
def test_outputs_that_no_table_holds(cli, monkeypatch, body, message, kept):
    code, _, err = cli("infer", *function(monkeypatch, body), "in", "-o", "out")
    assert (code, message in err) == (2, True), err
    assert sum(pq.read_metadata(file).num_rows for file in files_of("out")) == kept


def test_kept_columns_give_way_to_the_source_and_the_outputs(cli, monkeypatch):
    columns = {"source": ["web"], "Corner": [1], "kept_source": [2]}
    put(".", {"t.parquet": table_of({"image": [FILES["0000.png"]], **columns})})
    arguments = ["t.parquet", "--keep", ",".join(columns), "-o", "out"]
    _, _, err = cli("infer", *function(monkeypatch), *arguments)
    assert rows_of("out")[0] == {
        "source": "t.parquet/0",
        "kept_kept_source": "web",
        "kept_Corner": 1,
        "kept_source": 2,
        "corner": corner(FILES["0000.png"]),
    }
    assert "the kept one is stored as 'kept_Corner'" in err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8(cli, monkeypatch):
    put("odd", {os.fsdecode(b"\xff/caf\xe9.png"): FILES["0000.png"], "é/é.png": FILES["0000.png"]})
    arguments = [*function(monkeypatch), "odd", "--keep", "folder", "-o", "out"]
    summary(cli, *arguments, code=0)
    names = [(row["source"], row["folder"]) for row in rows_of("out")]
    assert names == [("odd/é/é.png", "é"), (r"odd/\udcff/caf\udce9.png", r"\udcff")]
    assert summary(cli, *arguments, "--resume")["resumed"] == 2


def test_a_job_in_which_nothing_succeeds_is_an_empty_table(cli, monkeypatch):
    put(".", {"a.tar": tar_of({"a.png": b"text", "a.cls": b"1"})})
    arguments = [*function(monkeypatch), "in/0003.png", "a.tar", "--keep", "cls", "-o", "out"]
    for flags in [], ["--resume"], ["--retry-failed"]:
        summary(cli, *arguments, *flags, code=1)
        assert (rows_of("out"), schema().names) == ([], ["source", "cls"])
    put("in", {"0003.png": FILES["0000.png"]})
    summary(cli, *arguments, "--retry-failed", code=1)
    assert [row["corner"] for row in rows_of("out")] == [corner(FILES["0000.png"])]


def test_the_shards_results_are_read_together(cli, monkeypatch):
    arguments = [*function(monkeypatch), *data_sets(".", 14)[1:5]]
    summary(cli, *arguments, "-o", "whole")
    for index in range(3):
        summary(cli, *arguments, "--shard", f"{index}/3", "-o", f"out/{index}")
    rows = pq.read_table(sorted(map(str, Path().glob("out/*/results/*.parquet")))).to_pylist()
    assert sorted(rows, key=str) == sorted(rows_of("whole"), key=str)
    assert len(rows) == 22


def test_another_programs_file_among_the_results_is_refused(cli, monkeypatch):
    put("out/results", {"mine.parquet": b"mine"})
    code, _, err = cli("infer", *function(monkeypatch), "in", "-o", "out", "--overwrite")
    assert (code, "holds results/mine.parquet" in err) == (2, True)
    assert snapshot("out/results") == {"mine.parquet": b"mine"}


@pytest.mark.parametrize(
    ("module", "arguments", "remedy"),
    [
        ("pyarrow.parquet", [], "extra [parquet]"),
        ("ray", ["--ray", "local"], 'pip install "ray[data]"'),
        ("fsspec", ["memory://a.png"], "pip install"),
    ],
)
def test_a_missing_package_is_named_before_the_model_is_opened(
    cli, monkeypatch, module, arguments, remedy
):
    monkeypatch.setitem(sys.modules, module, None)
    code, _, err = cli("infer", "absent:model", "in", *arguments, "-o", "out")
    assert (code, remedy in err, os.path.exists("out")) == (2, True, False)


def test_what_a_model_prints_stays_out_of_the_summary(cli, monkeypatch):
    arguments = function(monkeypatch, "print('hello'); return pixels[:, 0, 0]")
    _, out, err = cli("infer", *arguments, "in", "-o", "out", "--json")
    assert (json.loads(out)["succeeded"], "hello" in err) == (9, True)


def test_tables_with_other_categories_may_outnumber_their_index_type(cli, monkeypatch):
    monkeypatch.setattr("vispipe.jobs.outputs.result_store.MAX_FILE_BYTES", 1 << 20)
    kinds = [f"kind {number}" for number in range(200)]
    for name, half in ("a.parquet", kinds[:100]), ("b.parquet", kinds[100:]):
        column = pa.array(half, pa.dictionary(pa.int8(), pa.string()))
        put(".", {name: table_of({"image": [FILES["0000.png"]] * 100, "kind": column})})
    arguments = ["a.parquet", "b.parquet", "--keep", "kind", "--batch-size", 100, "-o", "out"]
    summary(cli, *function(monkeypatch), *arguments, code=0)
    assert [row["kind"] for row in rows_of("out")] == kinds
    assert list(pytest.importorskip("pandas").read_parquet("out/results")["kind"]) == kinds

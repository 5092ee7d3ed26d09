"""CSV, TSV and JSON Lines, as people save them. The rows that were written are the oracle."""

import csv
import gzip
import io
import json
import os

import numpy as np
import pytest
from support.jobs import PIXELS, keep_lines, labels, lines, pictures, put, sources

import vispipe

LONG = "12345678901234567890123"
CLEAN = f"id,path,label\n007,a.png,chat\n{LONG},b é.png,\n"
ROWS = [("a.png", "007", "chat"), ("b é.png", LONG, None)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(name, data, keep=(), **options):
    """Each row's path and kept values, or its error."""
    put(".", {name: data})
    return [
        item.content.cause
        if isinstance(item.content, vispipe.InputError)
        else (item.content, *item.columns.values())
        for item in vispipe.read(name, keep=keep, **options)
    ]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "|"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , ").replace("\n", " \n "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",\n", "\n"),
        "\n\n" + CLEAN.replace("\n", "\n \n,,\n"),
        "My photos\n\n" + CLEAN,
        "My photos,,\n,,\n" + CLEAN,
        f'"id", "path", "label"\n"007" , "a.png" ,"chat"\n"{LONG}","b é.png",""\n',
        f",id,path,label\n0,007,a.png,chat\n1,{LONG},b é.png,\n",
        gzip.compress(CLEAN.encode("utf-16"), mtime=0),
    ],
)
def test_every_way_to_save_a_table(data):
    for name in ("t.csv", "T.TSV", "t.csv.gz"):
        assert rows(name, data, ["id", "label"]) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t")
def test_whatever_the_csv_module_writes(delimiter):
    rng = np.random.default_rng(ord(delimiter))
    for _ in range(40):
        letters = rng.choice(list('a ,;|"é\t\n'), (5, 6))
        captions = [f"<{''.join(row)}>" for row in letters]
        expected = [(f"{n},;.png", caption) for n, caption in enumerate(captions)]
        step = rng.choice([1, -1])
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]).item()
        writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
        writer.writerows(row[::step] for row in [("file", "caption"), *expected])
        assert rows("t.csv", text.getvalue(), ["caption"]) == expected


def test_lists_with_no_header():
    put(".", {"3f9a": b""})
    assert rows("t.csv", "a.png\nb, c.png\n") == [("a.png",), ("b, c.png",)]
    assert rows("t.csv", "b, c.png\na.png\n") == [("b, c.png",), ("a.png",)]
    assert rows("t.csv", '3f9a\n"a,b"\n') == [("3f9a",), ("a,b",)]
    assert rows("t.csv", "file\nb, c.png\nd, e.png\n") == [("b, c.png",), ("d, e.png",)]
    assert rows("t.tsv", "01\ta.png\n02\tb.png\n", ["0"]) == [("a.png", "01"), ("b.png", "02")]
    # A first row that lacks its input is no header.
    assert rows("t.csv", "01,\n02,b.png\n03,c.png\n")[1:] == [("b.png",), ("c.png",)]


def test_a_bad_row_fails_alone():
    text = 'path,text\na.png,x,y\nb.png,"open\nc.png,ok\n,none\n'
    text += 'd.png,caf\xe9\ne.png,5 inch"\nf.png,"\n'
    assert rows("t.csv", text.encode("cp1252") + b"g.png,end\n", ["text"]) == [
        "line 2 has 3 fields, and the table has 2 columns; "
        "put a value that holds ',' in double quotes",
        "line 3 has a quotation mark that is not closed",
        ("c.png", "ok"),
        "the row has no input: 'path' is null",
        "a value cannot be read: 'text': it is not UTF-8 text; save the table as UTF-8",
        ("e.png", '5 inch"'),
        "line 8 has a quotation mark that is not closed",
        ("g.png", "end"),
    ]


def test_quotes_in_a_tsv_file_may_be_mere_text():
    captions = ['"Hi" she said', '"open', "x" * 200_000, 'shut"', "plain"]
    expected = [(f"{n}.png", caption) for n, caption in enumerate(captions)]
    text = "".join(f"{caption}\t{path}\n" for path, caption in [("file", "text"), *expected])
    assert rows("t.tsv", text, ["text"]) == expected


@pytest.mark.parametrize(
    "value", ["1, " * 50_000 + "2", "1\n" * 70_000 + "2"], ids=["wide", "tall"]
)
def test_a_value_may_be_longer_than_the_csv_module_allows(value):
    limit = csv.field_size_limit()
    uri = "data:image/png;base64," + "A" * limit
    expected = [(uri, "first"), ("a.png", value), ("b.png", "last")]
    csv.writer(text := io.StringIO()).writerows([("image", "mask"), *expected])
    assert rows("t.csv", text.getvalue(), ["mask"]) == expected
    assert csv.field_size_limit() == limit


def test_a_quote_that_is_closed_many_rows_later_swallows_none():
    expected = [(f"{n}.png", "x" * 1000) for n in range(200)] + [("z.png", '5 inch"')]
    text = 'path,text\na.png,"open, and more\n' + "".join(f"{a},{b}\n" for a, b in expected)
    fault = "line 2 has a quotation mark that is not closed"
    assert rows("t.csv", text, ["text"]) == [fault, *expected]


def test_json_lines():
    records = [
        {"id": int(LONG), "image": "a.png", "tags": ["x"]},
        {"id": "007", "image": {"path": "b.png"}},
        {"image": ["c.png", "d.png"], "id": 1.5},
    ]
    text = "\r\n\r\n".join([*map(json.dumps, records), '{"image": "e.', "7"])
    for data in (text.encode("utf-8-sig"), text.encode("utf-16"), gzip.compress(text.encode())):
        assert rows("t.jsonl", data, ["id", "tags"]) == [
            ("a.png", int(LONG), ["x"]),
            ("b.png", "007", None),
            ("c.png", 1.5, None),
            ("d.png", 1.5, None),
            "line 7 is not JSON: Unterminated string starting at",
            "line 9 holds no columns",
        ]
    assert rows("t.ndjson", '"a.png"\n"b.png"\n') == [("a.png",), ("b.png",)]


def test_the_column_is_found_or_asked_for():
    assert rows("t.csv", "text,file\nsee x.png,a.png\nno,b.png\nno,c.png\n")[0] == ("a.png",)
    assert rows("t.csv", "a,b\n1.png,2.png\n", column="b") == [("2.png",)]
    for text, options, message in [
        ("a,b\n1.png,2.png\n", {}, "any of a, b"),
        ("id,label\n1,cat\n", {}, "there are id, label"),
        ("path\na.png\n", {"column": "Path"}, "did you mean 'path'"),
        ("path,label\na.png,1\n", {"keep": ["lable"]}, "did you mean 'label'"),
    ]:
        with pytest.raises(vispipe.ConfigError, match=message):
            rows("t.csv", text, **options)


def test_a_fault_of_the_whole_follows_the_good_rows():
    assert rows("t.csv", "") == rows("t.csv", "a,b\n") == ["the table has no rows"]
    assert "byte-order mark" in rows("t.csv", CLEAN.encode("utf-16-le"))[0]
    for count in (100, 5000):
        data = gzip.compress("".join(f"{n}.png\n" for n in range(count)).encode())
        *good, fault = rows("t.csv.gz", data[:-20])
        assert good == [(f"{n}.png",) for n in range(len(good))] and "truncated" in fault
        assert len(good) > count / 2


def test_a_job_over_a_table_beside_its_images(cli):
    files = pictures(5, bad=(1,))
    text = "file;n\n" + "".join(f"images/{name};0{n}\n" for n, name in enumerate(files))
    put("set/images", files)
    put(".", {"c.toml": PIXELS, "set/labels.csv": text, "set/ids.csv": "id,label\n1,cat\n"})
    run = ["run", "c.toml", "--device", "cpu", "--batch-size", 2, "-o", "out"]
    for count in range(6):
        assert cli(*run, "set/labels.csv", "--keep", "n", "--resume")[0] == 1
        assert sources("out") == [f"set/labels.csv/{n}" for n in range(5)]
        assert labels("out") == [{"n": f"0{n}"} for n in range(5)]
        assert ["error" in line for line in lines("out")] == [0, 1, 0, 0, 0]
        keep_lines("out", count)
    images = [os.path.join("set/images", name) for name in files]
    for given in ("set", "set/*", "set/**/*"):
        assert [item.name for item in vispipe.read(given)] == images
    assert [item.name for item in vispipe.read(["set/ids.csv", *images])][1:] == images

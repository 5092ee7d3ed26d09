"""`--keep` on archives: each image gets the members of its own sample, and no other's."""

from functools import partial

import numpy as np
import pytest
from support.jobs import IMAGES, PIXELS, labels, lines, pictures, put, tar_of, zip_of

import vispipe
from vispipe.sources import containers, entries
from vispipe.sources.data_sets import samples
from vispipe.sources.remote.retries import RetryPolicy, UnavailableError

PICTURE = pictures(1)["0000.png"]
LABELLED = IMAGES._replace(keep=("cls", "txt"))


@pytest.fixture
def run(cli, tmp_path):
    put(tmp_path, {"c.toml": PIXELS})
    return lambda *more: cli("run", "c.toml", "-o", "out", "--device", "cpu", "--overwrite", *more)


def random_samples(rng, count):
    """Members in any order within their sample, and what each image should be given."""
    members, expected = {}, []
    for number in range(count):
        key = f"v1.{number % 2}/{'long' * 30 * (number % 3)}{number // 2}"
        contents = {
            "cls": b"%d" % number,
            "txt": b"t%d" % number,
            "png": b"",
            "b.jpg": b"",
            "x": b"",
        }
        chosen = [extension for extension in rng.permutation(list(contents)) if rng.random() < 0.7]
        members |= {f"{key}.{extension}": contents[extension] for extension in chosen}
        values = {"cls": number, "txt": f"t{number}"}
        kept = {name: value if name in chosen else None for name, value in values.items()}
        expected += [(f"{key}.{end}", kept) for end in chosen if end in ("png", "b.jpg")]
    return members, expected


@pytest.mark.parametrize(("name", "pack"), [("a.tar", tar_of), ("a.zip", zip_of)])
def test_members_before_or_after_their_image_or_missing(run, name, pack):
    members, expected = random_samples(np.random.default_rng(0), 200)
    put(".", {name: pack(members)})
    inputs = [(entry.name, entry.columns) for entry in entries.entries([name], LABELLED)]
    assert inputs == [(f"{name}/{member}", kept) for member, kept in expected]


@pytest.mark.parametrize("selection", [IMAGES, LABELLED], ids=["plain", "labelled"])
@pytest.mark.parametrize("share", [1, 0.7], ids=["whole", "cut"])
def test_the_spans_of_a_tar_add_up_to_it(run, selection, share):
    def read(*span):
        inputs = entries.listed(["a.tar"], selection, RetryPolicy(), *span)
        return [(entry.name, str(entry.content), entry.columns) for entry in inputs]

    data = tar_of(random_samples(np.random.default_rng(1), 40)[0])
    put(".", {"a.tar": data[: int(len(data) * share)]})
    for step in (1, 3):
        spans, _ = containers.split_points("a.tar", selection, step)
        stops = [*(span.start for span in spans[1:]), None]
        spans = [span._replace(stop=stop) for span, stop in zip(spans, stops, strict=True)]
        assert len(spans) > 8 and [entry for span in spans for entry in read(span)] == read()
    put(".", {"a.tar": data[:512]})
    with pytest.raises(UnavailableError):
        read(spans[3])
    put(".", {"a.tar": tar_of({"a.png": b""}, "gz")})
    assert containers.split_points("a.tar", selection, 1) == ([], 0)


def test_the_types_of_members(run):
    deep = b"[" * 100 + b"]" * 100
    members = {"cls": b"7\n", "TXT": "é\n".encode(), "id": b"007", "seg.png": PICTURE}
    members |= {"bad.json": b"{", "deep.json": deep}
    members["meta.json"] = b'{"a": [1e999, 36893488147419103232]}'
    put(".", {"a.tar": tar_of({f"s.{k}": v for k, v in (members | {"png": PICTURE}).items()})})
    assert run("a.tar", "--keep", ",".join(members).lower())[0] == 0
    ((source, _, kept),) = vispipe.read_output("out", columns=True)
    assert source == "a.tar/s.png"
    assert kept == {
        "cls": 7,
        "txt": "é\n",
        "id": "007",
        "seg.png": PICTURE,
        "bad.json": "{",
        "deep.json": deep.decode(),
        "meta.json": {"a": [np.inf, 1 << 65]},
    }


def test_names_with_more_dots_and_members_that_lie_apart(run):
    names = ["a.1.png", "a.1.txt", "a.10.png", "a.2.txt", "a.2.png", "b.png", "c.png", "b.txt"]
    members = {name: PICTURE if "png" in name else name.encode() for name in names}
    put(".", {"a.tar": tar_of(members), "loose.png": PICTURE})
    code, _, err = run("a.tar", "loose.png", "--keep", "txt")
    assert [columns["txt"] for columns in labels("out")] == [
        "a.1.txt",
        None,
        "a.2.txt",
        "b.txt",
        None,
        None,
    ]
    assert (code, "a.tar: 2 of 5 have no .txt" in err) == (0, True)


@pytest.mark.parametrize(
    ("name", "pack"),
    [("a.tar", tar_of), ("a.tgz", partial(tar_of, compression="gz")), ("a.zip", zip_of)],
)
def test_every_order_gives_the_same_labels(tmp_path, name, pack):
    expected = {"cat.png": 0, "cat.1.png": 1, "cat.1.2.png": 2, "cat.3.png": None, "d.x.png": 5}
    expected |= {"d.left.png": 4, "d.0.png": 4, "e.png": 6, "e.jpg": 7, "v1.0/f": 8, "v1.1/f": None}
    given = {
        "cat": 0,
        "cat.1": 1,
        "cat.1.2": 2,
        "d": 4,
        "d.x": 5,
        "e.png": 6,
        "e.jpg": 7,
        "v1.0/f": 8,
    }
    members = dict.fromkeys(expected, PICTURE) | {f"{k}.cls": b"%d" % n for k, n in given.items()}
    rng, path = np.random.default_rng(0), f"{tmp_path}/{name}"
    for order in [sorted(members), *(rng.permutation(list(members)) for _ in range(20))]:
        put(".", {path: pack({str(member): members[member] for member in order})})
        inputs = entries.entries([path], IMAGES._replace(keep=("cls",)))
        assert {
            entry.name.removeprefix(f"{path}/"): entry.columns["cls"] for entry in inputs
        } == expected


def test_names_that_joined_archives_use_twice(run):
    parts = [{"a.png": PICTURE, "a.cls": b"1"}, {"a.png": PICTURE, "a.cls": b"2", "b.png": PICTURE}]
    put(".", {"a.tar": b"".join(map(tar_of, [*parts, {"a.png": PICTURE}]))})
    assert run("a.tar", "--keep", "cls")[0] == 1
    assert [columns["cls"] for columns in labels("out")] == [1, 2, None, None]
    assert "several members have its name" in lines("out")[3]["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_labels_that_were_saved_on_windows(run, encoding):
    texts = {"a.cls": "3\r\n", "a.txt": "é", "a.json": '{"a": "é"}'}
    members = {name: text.encode(encoding) for name, text in texts.items()}
    put(".", {"a.tar": tar_of(members | {"a.png": PICTURE})})
    assert run("a.tar", "--keep", "cls,txt,json")[0] == 0
    assert labels("out") == [{"cls": 3, "txt": "é", "json": {"a": "é"}}]


def test_an_image_whose_label_is_lost_fails(run):
    whole = tar_of({"a.png": PICTURE, "a.cls": b"1", "b.png": PICTURE, "b.cls": b"2" * 600})
    for end in (whole.index(b"b.cls") + 9, whole.index(b"2" * 600) + 9):
        put(".", {"a.tar": whole[:end], "b.tar": tar_of({"a.cls": b"1"})})
        assert run("a.tar", "b.tar", "--keep", "cls")[0] == 1
        good, lost, cut, empty = lines("out")
        assert (good["columns"], cut["source"]) == ({"cls": 1}, "a.tar")
        assert "its .cls cannot be read" in lost["error"] and "no input" in empty["error"]


def test_one_endless_sample_is_not_held_in_memory():
    taken, index = [], samples.LabelIndex("a", [], LABELLED)
    members = (taken.append(n) or samples.Entry(f"a/s.{n}.png", b"") for n in range(10**6))
    assert next(samples.labelled("a", members, LABELLED, lambda: index)).name == "a/s.0.png"
    assert len(taken) < 1000

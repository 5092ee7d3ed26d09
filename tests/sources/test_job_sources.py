import gzip
import io
import json
import os
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save
from support import assert_same_bits, on_cpu, pillow_pixels
from support.jobs import IMAGES, PIXELS, lines, pictures, put, results, sources, tar_of, zip_of

import vispipe
from vispipe.sources import entries, search

FILES = pictures(6, side=(30, 40))
PICTURE = FILES["0000.png"]
TREE = ["a/1.png", "a/10.PNG", "a/b/2.png", "a/c.png", "h [20]/3.png", "x[1].png", "x1.png"]


@pytest.fixture
def tree(tmp_path, monkeypatch):
    clutter = ["a/._1.png", "a/.git/4.png", "a/notes.txt"]
    put(tmp_path, dict.fromkeys(TREE + clutter, PICTURE) | {"a/5.bin": b"5"})
    (tmp_path / "a/b/loop").symlink_to("..")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(cli, tmp_path):
    put(tmp_path, {"c.toml": PIXELS})
    return lambda *arguments: cli("run", "c.toml", "-o", "out", "--device", "cpu", *arguments)


def streamed(path, data):
    path.write_bytes(data)
    inputs = entries.entries([str(path)], IMAGES)
    return {entry.name.removeprefix(f"{path}").lstrip("/"): entry.content for entry in inputs}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("a", TREE[:4]),
        ("a/", TREE[:4]),
        ("a/*", TREE[:4]),
        ("a/**", ["a/1.png", "a/10.PNG", "a/b/2.png", "a/c.png"]),
        ("a/*.png", ["a/1.png", "a/c.png"]),
        ("a/**/*.png", ["a/1.png", "a/c.png", "a/b/2.png"]),
        ("*/[0-9].png", ["a/1.png", "h [20]/3.png"]),
        ("a/*.bin", ["a/5.bin"]),
        ("a/*/../c.png", ["a/b/../c.png"]),
        ("h [20]", ["h [20]/3.png"]),
        ("h [20]/*.png", ["h [20]/3.png"]),
        ("x[1].png", ["x[1].png"]),
        ("x[12].png", ["x1.png"]),
        ("gone[1].png", ["gone[1].png"]),
        ("s-{08..10}.tar", ["s-08.tar", "s-09.tar", "s-10.tar"]),
        ("{9..10}/{0..1}", ["9/0", "9/1", "10/0", "10/1"]),
    ],
)
def test_folders_patterns_and_ranges(tree, tmp_path, given, expected):
    assert search.find([given], "image") == expected
    assert search.find([f"{tmp_path}/{given}"], "image") == [f"{tmp_path}/{x}" for x in expected]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "*.gif"], "no input files match *.gif"),
        ([], "no input files"),
        (["--files-from", "gone.txt"], "gone.txt: No such file"),
        (["--files-from", "wide.txt"], "UTF-16"),
        (["s-{0..99999999999}.tar"], "at most 10,000,000 names"),
        (["a", "--resume", "--overwrite"], "not both"),
    ],
)
def test_a_wrong_source_exits_with_2(tree, run, tmp_path, arguments, message):
    put(tmp_path, {"wide.txt": "a/1.png\r\n".encode("utf-16")})
    code, _, err = run(*arguments)
    assert (code, message in err, os.path.exists("out")) == (2, True, False)


@pytest.mark.parametrize(
    "text",
    [
        b"x[1].png\n b \xff.png\na/1.png",
        b"\xef\xbb\xbfx[1].png\r\n\r\n b \xff.png\r\n  \r\na/1.png\r\n",
        b'"x[1].png"\t\n b \xff.png\n a/1.png \n',
        b"x[1].png\0 b \xff.png\0a/1.png\0",
    ],
)
def test_lists_as_people_save_them(tree, run, tmp_path, monkeypatch, text):
    expected = ["x[1].png", os.fsdecode(b" b \xff.png"), "a/1.png"]
    put(tmp_path, {"list": text, expected[1]: PICTURE})
    assert (run("--files-from", "list")[0], sources("out")) == (0, expected)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    assert (run("x1.png", "-", "--overwrite")[0], sources("out")) == (0, ["x1.png", *expected])


def test_odd_names_survive(run, tmp_path):
    names = sorted(['a "q" \\.png', "b\nc.png", "[red]é\u2028.png", os.fsdecode(b"\xff.png")])
    files = dict.fromkeys(names, PICTURE)
    put(tmp_path, {"a.tar": tar_of(files)})
    put(tmp_path / "in", files)
    assert run("in", "a.tar")[0] == run("in", "a.tar", "--resume")[0] == 0
    expected = [f"{place}/{name}" for place in ("in", "a.tar") for name in names]
    assert sources("out") == [source for source, _ in vispipe.read_output("out")] == expected


@pytest.mark.parametrize("given", [".", "**/*.safetensors", "*/*", "in/x.safetensors out/*"])
def test_the_output_is_never_input(cli, tmp_path, given):
    put(tmp_path, {"in/x.safetensors": save({"x": np.ones((3, 64), np.float32)})})
    assert cli("run", "projection", "in", "-o", "out")[0] == 0
    assert cli("run", "projection", *given.split(), "-o", "./out/", "--overwrite")[0] == 0
    assert [os.path.normpath(source) for source in sources("out")] == ["in/x.safetensors"]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".TGZ", ".tar.bz2", ".tar.xz", ".zip"])
def test_an_archive_gives_its_images_in_its_own_order(run, tmp_path, suffix):
    wanted = {"d/" * 70 + name: data for name, data in reversed(FILES.items())}
    clutter = ["0.json", "0.cls", "._0.png", "__MACOSX/0.png", ".git/0.png"]
    members = dict.fromkeys(clutter, PICTURE) | wanted
    compression = suffix.lower().rpartition(".")[2].replace("tgz", "gz").replace("tar", "")
    data = zip_of(members) if suffix == ".zip" else tar_of(members, compression)
    put(tmp_path, {f"s-0{suffix}": data, f"s-1{suffix}": data})
    assert run("s-{0..1}" + suffix, f"s-0{suffix}")[0] == 0
    assert sources("out") == [f"s-{n}{suffix}/{name}" for n in (0, 1) for name in wanted]
    for (_, tensors), data in zip(results("out"), [*wanted.values()] * 2, strict=True):
        assert_same_bits(tensors["pixel_values"][0], pillow_pixels(data))


def test_tensors_in_an_archive(cli, tmp_path):
    x, buffer = np.arange(192, dtype=np.float32).reshape(3, 64), io.BytesIO()
    np.save(buffer, x)
    members = {
        "a.npy": buffer.getvalue(),
        "b.safetensors": save({"x": x}),
        "c.npy": b"",
        "d.png": b"",
    }
    put(tmp_path, {"t.tar": tar_of(members)})
    assert cli("run", "projection", "t.tar", "-o", "out")[0] == 1
    a, b, c = (output for _, output in results("out"))
    assert_same_bits(np.concatenate([a["features"], b["features"]]), on_cpu("projection", [x, x]))
    assert c.startswith("not a readable .npy file")


def test_a_folders_archives_are_read_only_if_it_has_nothing_else(run, tmp_path):
    put(tmp_path, {"in/a.zip": zip_of({"a.png": PICTURE})})
    assert (run("in")[0], sources("out")) == (0, ["in/a.zip/a.png"])
    put(tmp_path, {"in/a.png": PICTURE})
    code, _, err = run("in", "--overwrite")
    assert (code, sources("out"), "left out 1 archive(s)" in err) == (0, ["in/a.png"], True)
    put(tmp_path, {"in/b.zip": zip_of({"b.png": PICTURE})})  # one file is not their content
    assert run("in", "--overwrite")[0] == 0
    assert sources("out") == ["in/a.png", "in/a.zip/a.png", "in/b.zip/b.png"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_tar_cut_anywhere_keeps_its_whole_members_and_says_so(tmp_path, compress):
    whole = tar_of(FILES | {"last.txt": b"x" * 600})
    with tarfile.open(fileobj=io.BytesIO(whole)) as archive:
        ends = {entry.name: entry.offset_data + entry.size for entry in archive}
    for size in [*range(0, ends["last.txt"] + 511, 256), *ends.values()]:
        by_name = streamed(tmp_path / "a.tar", compress(whole[:size]))
        good = {name: item for name, item in by_name.items() if isinstance(item, bytes)}
        assert good == {name: data for name, data in FILES.items() if ends[name] <= size}, size
        assert list(by_name)[-1] == "" and "truncated" in by_name[""].cause, size


def test_damage_in_a_tar_is_reported(tmp_path):
    whole, path = tar_of(FILES), tmp_path / "a.tar"
    place = whole.index(b"0002.png")
    by_name = streamed(path, whole[:place] + b"?" + whole[place + 1 :])
    assert list(by_name) == ["0000.png", "0001.png", ""]
    assert "nothing after 0001.png" in by_name[""].cause
    packed = gzip.compress(whole)
    assert "truncated" in streamed(path, packed[: len(packed) // 2])[""].cause
    assert "CRC" in streamed(path, packed[:-8] + bytes(8))[""].cause


def test_tars_that_were_joined(tmp_path):
    joined = tar_of({"./a.png": b"1"}, "gz") + tar_of({"b.png": b"2"}, "gz")
    assert streamed(tmp_path / "a.tgz", joined) == {"a.png": b"1", "b.png": b"2"}


def test_links_and_false_sizes_in_a_tar(tmp_path):
    link, huge = tarfile.TarInfo("link.png"), tarfile.TarInfo("huge.png")
    link.type, link.linkname, huge.size = tarfile.SYMTYPE, "a.png", 1 << 40
    by_name = streamed(tmp_path / "a.tar", link.tobuf() + tar_of({"a.png": b"1"}))
    assert ("is a link" in by_name["link.png"].cause, by_name["a.png"]) == (True, b"1")
    by_name = streamed(tmp_path / "a.tar", huge.tobuf())
    assert ("the limit is" in by_name["huge.png"].cause, list(by_name)[-1]) == (True, "")


def test_a_zips_member_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("vispipe.base.files.MAX_FILE_BYTES", 100)
    members = {"big.png": bytes(101), "crc.png": b"damage", "locked.png": b"", "ok.png": bytes(100)}
    data = bytearray(zip_of(members, zipfile.ZIP_STORED).replace(b"damage", b"DAMAGE"))
    data[data.rindex(b"locked.png") - 38] |= 1  # the flags of its entry in the directory
    by_name = streamed(tmp_path / "a.zip", data)
    assert by_name.pop("ok.png") == bytes(100)
    for error, word in zip(by_name.values(), ["101 bytes", "CRC", "encrypted"], strict=True):
        assert word in error.cause


def test_bad_archives_fail_alone_and_are_grouped_by_cause(run, tmp_path):
    bad = {"cut.zip": zip_of(FILES)[:-30], "text.tar": b"x" * 2000, "none.tar": tar_of({})}
    put(tmp_path, bad | {"good.zip": zip_of({"a.png": b"", "b.png": PICTURE})})
    code, out, err = run(*bad, "gone.tar", "good.zip", "--json")
    assert (code, sources("out")) == (1, [*bad, "gone.tar", "good.zip/a.png", "good.zip/b.png"])
    assert "shard" in lines("out")[-1]
    assert json.loads(out)["errors"] == {
        "the archive is truncated or damaged": 2,
        "the archive holds no input": 1,
        "No such file or directory": 1,
        "the file is empty": 1,
    }
    assert "the archive is truncated or damaged 2" in " ".join(err.split())

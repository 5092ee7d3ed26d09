"""A search takes every file that holds an input, whatever its name, and counts the others."""

import io
import json
import uuid

import numpy as np
import pytest
from PIL import Image
from support import ROOT, noise
from support.jobs import PIXELS, pictures, put, sources, tar_of, zip_of
from support.local_cluster import use_local_cluster

import vispipe
from vispipe.sources import kinds, search

PICTURE = pictures(1)["0000.png"]
INPUTS = dict.fromkeys(["3f9a1c", "a.jpg_large", "b.png", "c.php"], PICTURE)
INPUTS["big"] = PICTURE + bytes(1 << 20)
OTHERS = {"README": b"BM is short", "a.json": b"{}", "b.json": b"{}", ".x.png": PICTURE, "e": b""}
OTHERS["raw.NEF"] = b"II*\0\x08\0\0\0"
COUNTS = {"(no ending)": 2, ".json": 2, "(hidden)": 1, ".nef": 1}


def test_every_format_that_pillow_writes_and_vispipe_reads(tmp_path):
    Image.init()
    picture, expected = Image.fromarray(noise(np.random.default_rng(0), 32, 32)), []
    with vispipe.Pipeline({"stages": []}, "cpu") as pipe:
        for name in sorted(set(Image.SAVE) - {"ICNS"}):  # that one takes seconds to write
            for mode in ("RGB", "L", "P", "1"):
                try:
                    picture.convert(mode).save(file := io.BytesIO(), name)
                except (OSError, ValueError, KeyError):
                    continue
                if pipe([file.getvalue()], on_error="skip").errors:
                    continue
                endings = [ending for ending, owner in Image.EXTENSION.items() if owner == name]
                files = [f"{tmp_path}/{name}-{mode}{ending}" for ending in ["", *endings]]
                put(tmp_path, dict.fromkeys(files, file.getvalue()))
                expected += files
    assert len(expected) > 100
    assert search.find([str(tmp_path)], "image") == sorted(expected)


def test_no_text_or_plain_array_looks_like_an_image():
    texts = ["BMW,2020,red\n", "P1 P2 P3\n", "P5\n10 20\nfoo", "P3,1,2\n", "GIF89a is old", "qoif"]
    texts += [
        "\n\n\n\n",
        "#define A_width 1\n",
        "SIMPLE text",
        "DanM, 3",
        "icns",
        "Image type: x\n",
    ]
    heads = [(text * 600).encode(code) for text in texts for code in ("utf-8", "utf-16-le")]
    heads += [path.read_bytes() for path in (ROOT / "docs").glob("*.md")]
    rng = np.random.default_rng(0)
    for dtype in ("u1", "<i2", "<i4", ">i4", "<i8", "<f4"):
        heads += [rng.integers(0, 50, 100).astype(dtype).tobytes() for _ in range(200)]
    assert [head[:20] for head in heads if kinds.looks_like_image(head[: kinds.HEAD_BYTES])] == []


@pytest.mark.parametrize("given", ["in", "in/*", "a.tar", "a.tgz", "a.zip", "bucket", "cluster"])
def test_inputs_are_known_by_content_and_the_rest_is_counted(cli, monkeypatch, given):
    files, flags = dict(sorted((INPUTS | OTHERS).items())), []
    put("in", files)
    put(".", {"c.toml": PIXELS, "a.tar": tar_of(files), "a.tgz": tar_of(files, "gz")})
    put(".", {"a.zip": zip_of(files)})
    if given == "bucket":
        given, system = (
            f"memory://{uuid.uuid4()}",
            pytest.importorskip("fsspec").filesystem("memory"),
        )
        system.pipe({f"{given}/{name}": data for name, data in files.items()})
    elif given == "cluster":
        use_local_cluster(monkeypatch)
        given, flags = "a.tar", ["--ray", "here", "--batch-size", 2]
    code, out, err = cli("run", "c.toml", given, "-o", "out", "--device", "cpu", "--json", *flags)
    assert (code, [name.rpartition("/")[2] for name in sources("out")]) == (0, sorted(INPUTS))
    counts = {key: n for key, n in COUNTS.items() if (key, given) != ("(hidden)", "in/*")}
    assert json.loads(out)["left_out_by_ending"] == counts
    assert f"Left out {json.loads(out)['left_out']} file(s): 2 " in err


def test_map_and_stats_search_alike(cli):
    put("in", INPUTS | OTHERS)
    with vispipe.Pipeline("clip", "cpu") as pipe:
        assert sum(len(batch.indices) for batch in pipe.map("in", on_error="raise")) == len(INPUTS)
    summary = json.loads(cli("stats", "clip", "in", "--device", "cpu", "--json")[1])
    assert (summary["inputs"], summary["left_out_by_ending"]) == (len(INPUTS), COUNTS)


def test_clips_are_known_by_ending_and_by_content(tmp_path):
    put(tmp_path, {"a": b"\0\0\0\x18ftypisom", "b.mpg": b"", "c": PICTURE, "d.png": PICTURE})
    assert search.find([str(tmp_path)], "video") == [f"{tmp_path}/a", f"{tmp_path}/b.mpg"]

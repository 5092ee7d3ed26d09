"""Documents and videos among a job's inputs, with one whole run and the originals as oracles."""

import base64
import gc
import json
import os
import pickle
import shutil
import sys
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from support import assert_same_bits, encode
from support.document_maker import pdf, rendered, scans, tiff
from support.jobs import (
    PADDED,
    PIXELS,
    assert_same_results,
    keep_lines,
    labels,
    lines,
    put,
    results,
    snapshot,
    sources,
    table_of,
    tar_of,
    zip_of,
)
from support.local_cluster import use_local_cluster
from support.servers import web_server

import vispipe
from vispipe.sources import entries, kinds
from vispipe.sources.documents import paging
from vispipe.sources.reading import Request
from vispipe.sources.remote import retries

PAGES = scans(3)
PHOTO = encode(PAGES[0], "PNG")
FOLDER = {"a.png": PHOTO, "b.pdf": pdf(3), "c.tif": tiff(PAGES), "d.tif": tiff(PAGES[1:2])}
NAMES = ["a.png", "b.pdf/0", "b.pdf/1", "b.pdf/2", "c.tif/0", "c.tif/1", "c.tif/2", "d.tif"]
BANDS = 'stages = [{ op = "pad" }]\noutput = { layout = "hwc", dtype = "f32" }'


@pytest.fixture
def run(cli):
    put(".", {"c.toml": PIXELS, "padded.toml": PADDED})

    def run(*more, out="out", config="c.toml"):
        return cli("run", config, "--device", "cpu", "-o", out, *more)

    return run


@pytest.fixture
def documents():
    pytest.importorskip("pypdfium2")
    put("in", FOLDER)


@pytest.fixture
def maker():
    pytest.importorskip("av")
    from support import video_maker

    return video_maker


def assert_pixels(folder, expected):
    for (_, tensors), pixels in zip(vispipe.read_output(folder), expected, strict=True):
        assert_same_bits(tensors["pixel_values"][0], pixels)


def unfinish(folder, count):
    keep_lines(folder, count)
    job = json.loads(Path(folder, "job.json").read_text())
    Path(folder, "job.json").write_text(json.dumps(job | {"complete": False, "inputs": None}))


def test_a_folder_gives_its_images_and_pages_in_order(run, documents, cli):
    assert run("in", "--dpi", 100, "--keep", "folder")[0] == 0
    assert sources("out") == [f"in/{name}" for name in NAMES]
    assert labels("out") == [{"folder": "in"}] * 8
    expected = [PAGES[0], *rendered(FOLDER["b.pdf"], 100), *PAGES, PAGES[1]]
    assert_pixels("out", expected)
    figures = json.loads(cli("stats", "c.toml", "in", "--dpi", 100, "--device", "cpu", "--json")[1])
    mean = np.concatenate([page.reshape(-1, 3) for page in expected]).mean(0)
    assert np.allclose(figures["mean"], mean)


def test_a_pdf_keeps_no_archive_or_table_out(run, documents):
    put("set", {"README.pdf": pdf(1), "a.tar": tar_of({"a.png": PHOTO})})
    assert [item.name for item in vispipe.read("set")] == ["set/README.pdf/0", "set/a.tar/a.png"]
    put("rows", {"README.pdf": pdf(1), "t.parquet": table_of({"image": [PHOTO]})})
    for given in "rows", "rows/*":
        assert [item.name for item in vispipe.read(given)][1:] == ["rows/t.parquet/0"]


def test_it_resumes_from_any_line(run, documents):
    arguments = "in", "--batch-size", 2
    assert run(*arguments, config="padded.toml")[0] == 0
    whole = results("out")
    for count in range(9):
        unfinish("out", count)
        assert run(*arguments, "--resume", config="padded.toml")[0] == 0
        assert_same_results(results("out"), whole)


def test_a_resume_needs_the_same_resolution_and_renderer(run, documents, monkeypatch):
    assert run("in", "--dpi", 72)[0] == 0
    version = pytest.importorskip("pypdfium2.version")
    versions = {"pypdfium2": str(version.PYPDFIUM_INFO), "pdfium": str(version.PDFIUM_INFO)}
    assert json.loads(Path("out/job.json").read_text())["paging"] == {"dpi": 72, **versions}
    unfinish("out", 2)
    before = snapshot("out")
    code, _, said = run("in", "--resume")
    assert code == 2 and "it had --dpi 72" in said
    monkeypatch.setattr(paging, "renderer", lambda: paging.Renderer("99", "1"))
    code, _, said = run("in", "--resume", "--dpi", 72)
    assert code == 2 and f"it needs pypdfium2 {version.PYPDFIUM_INFO}" in said
    assert snapshot("out") == before
    assert run("in/a.png", out="photos")[0] == 0
    assert run("in/a.png", "--resume", "--dpi", 9, out="photos")[0] == 0


def test_a_job_of_the_last_release_goes_on_as_it_began(run, monkeypatch):
    put("in", FOLDER | {"e.mp4": b"film"})
    put(".", {"z.zip": zip_of(FOLDER)})
    arguments = "in", "z.zip", "in/b.pdf", "--batch-size", 2
    with monkeypatch.context() as patch:
        patch.setattr(kinds, "SEARCH_VERSION", 1)
        assert run(*arguments)[0] == 1
    job = Path("out/job.json").read_text()
    assert set(json.loads(job)) == {
        *("format_version", "fingerprint", "batch_size", "complete", "inputs")
    }
    names = [f"{place}/{name}" for place in ("in", "z.zip") for name in ("a.png", "c.tif", "d.tif")]
    for count in range(8):
        unfinish("out", count)
        assert run(*arguments, "--resume")[0] == 1
        assert sources("out") == [*names, "in/b.pdf"]
        assert_pixels("out", [PAGES[0], PAGES[0], PAGES[1]] * 2)
        assert Path("out/job.json").read_text() == job
    assert "no --step or --fps" in run(*arguments, "--resume", "--step", 1)[2]


@pytest.mark.parametrize(
    ("name", "data"),
    [("b.pdf", pdf(5)), ("c.tif", tiff(scans(2, seed=1))), ("d.tif", tiff(PAGES))],
    ids=["PDF", "TIFF", "more pages"],
)
def test_a_changed_document_is_done_again(run, documents, name, data):
    put("in", {"e.png": PHOTO, "f.png": PHOTO})
    assert run("in")[0] == 0
    put("in", {name: data})
    assert run("in", "--resume")[0] == run("in", out="new")[0] == 0
    assert_same_results(results("out"), results("new"))


def test_mended_documents_are_retried(run, documents):
    put("in", {"b.pdf": pdf(3, b"secret"), "c.tif": FOLDER["c.tif"][:700]})
    assert run("in")[0] == 1
    assert "encrypted" in lines("out")[1]["error"] and "lost" in lines("out")[-2]["error"]
    put("in", FOLDER)
    assert run("in", "--retry-failed")[0] == run("in", out="new")[0] == 0
    assert_same_results(results("out"), results("new"))


def test_shards_and_actors_cut_a_long_file(run, maker, monkeypatch):
    pytest.importorskip("pypdfium2")
    put("in", {"a.pdf": pdf(14), "b.tif": tiff(scans(15))[:-700], "c.mp4": maker.clip(40)})
    for name in os.listdir("in"):
        arguments = f"in/{name}", "--step", 3, "--batch-size", 2
        code = run(*arguments, out=name)[0]
        parts = []
        for number in range(3):
            run(*arguments, "--shard", f"{number}/3", out=f"{name}-{number}")
            part = results(f"{name}-{number}")
            assert 4 <= len(part) <= 6
            parts += part
        assert_same_results(parts, results(name))
        with monkeypatch.context() as patch:
            tasks = use_local_cluster(patch)
            assert run(*arguments, "--ray", "local", out=f"{name}-ray")[0] == code
        assert len(tasks) == (8 if name == "b.tif" else 7)  # its fault begins a batch
        assert_same_results(results(f"{name}-ray"), results(name))


def test_what_an_actor_is_sent_can_be_pickled(run, documents):
    found = Request(["in"], step=2).find("image")
    assert len(list(entries.entries(found.files, found.selection))) == 8
    files, selection, _ = pickle.loads(pickle.dumps(found))
    assert [x.name for x in entries.entries(files, selection)] == [f"in/{name}" for name in NAMES]


def test_a_shard_refuses_a_tiff_that_has_become_a_container(run):
    put("in", {"a.tif": tiff(PAGES[:1]), "b.tif": tiff(PAGES)})
    assert run("in", "--shard", "0/2")[0] == 0
    put("in", {"a.tif": tiff(PAGES)})
    assert "the inputs have changed" in run("in", "--shard", "0/2", "--resume")[2]


def test_without_the_renderer_a_stray_pdf_stops_nothing(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    put("in", FOLDER)
    code, _, said = run("in")
    assert code == 0 and "1 PDF(s) are left out" in said and "install the extra [pdf]" in said
    assert sources("out") == [f"in/{name}" for name in NAMES if "pdf" not in name]
    assert run("in/a.png", "in/b.pdf", out="named")[0] == 1
    assert "install the extra [pdf]" in lines("named")[1]["error"]
    assert "install the extra" in run("in/b.pdf", "--shard", "1/2", out="part")[2]
    put("only", {"a.pdf": pdf(1)})
    code, _, said = run("only", out="none")
    assert code == 2 and "install the extra [pdf]" in said


def test_no_member_or_cell_gives_only_its_first_page(run):
    put(".", FOLDER)
    uri = "data:image/tiff;base64," + base64.b64encode(FOLDER["c.tif"]).decode()
    put(".", {"a.tar": tar_of(FOLDER), "t.csv": "\n".join(["path", *FOLDER, f'"{uri}"'])})
    put(".", {"t.parquet": table_of({"file": list(FOLDER.values())})})
    assert run("a.tar", "t.parquet", "t.csv")[0] == 1
    errors = [line.get("error") for line in lines("out")]
    assert [error is None for error in errors] == [True, False, False, True] * 3 + [False]
    assert all("it is a PDF" in error for error in errors[1::4])
    assert all("the TIFF has 3 pages" in error for error in errors[2::4] + errors[-1:])


def test_no_name_hides_a_documents_pages(run):
    disguised = {"a.jpg": PHOTO, "b.jpg": FOLDER["b.pdf"], "c.jpg": FOLDER["c.tif"]}
    disguised["d.png"] = FOLDER["d.tif"]
    put("in", disguised)
    cells = [*(f"in/{name}" for name in disguised), f'"DATA:,{quote(FOLDER["c.tif"])}"']
    put(".", {"a.tar": tar_of(disguised), "t.csv": "\n".join(["path", *cells])})
    assert run("in", "a.tar", "t.csv")[0] == 1
    errors = [line.get("error") for line in lines("out")]
    assert [error is None for error in errors] == [True, False, False, True] * 3 + [False]
    assert all("PDF" in error and "ends in .pdf" in error for error in errors[1::4])
    assert all("the TIFF has 3 pages" in error for error in errors[2::4] + errors[-1:])


def test_urls(run, maker, monkeypatch, tmp_path):
    pytest.importorskip("pypdfium2")
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "copies"))
    os.mkdir("copies")
    with web_server() as web:
        web.files |= {"/b.pdf?token=s3cret": pdf(3), "/v.mp4": maker.clip(6)}
        web.files |= {"/c.tif": FOLDER["c.tif"], "/paper": pdf(1)}
        web.mishaps["/b.pdf?token=s3cret"] += [503, "cut"]
        web.mishaps["/v.mp4"] += ["cut"]
        assert run(*(web.url + target for target in web.files), "--step", 4)[0] == 1
    names = ["b.pdf/0", "b.pdf/1", "b.pdf/2", "v.mp4/0", "v.mp4/4", "c.tif", "paper"]
    assert sources("out") == [f"{web.url}/{name}" for name in names]
    assert_pixels("out", [*rendered(pdf(3)), *maker.decoded(maker.clip(6))[::4]])
    assert "3 pages" in lines("out")[-2]["error"] and "is a PDF" in lines("out")[-1]["error"]
    gc.collect()
    assert not os.listdir("copies")


def test_videos_need_a_choice_of_frames(run, maker):
    put("in", {"a.png": PHOTO, "b.mp4": maker.clip(), "c.gif": encode(PAGES[0], "GIF")})
    code, out, said = run("in", "--json")
    assert code == 0 and json.loads(out)["left_out_by_ending"] == {".mp4": 1}
    assert "1 video(s) are left out; --step or --fps" in said
    shutil.copy("in/b.mp4", "film")
    for item in vispipe.read(["in/b.mp4", "film"]):
        assert "--step or --fps" in item.content.cause
    names = ["in/a.png", "in/b.mp4/0", "in/b.mp4/20", "in/c.gif", "film/0", "film/20"]
    assert [item.name for item in vispipe.read(["in", "film"], step=20)] == names
    put(".", {"a.zip": zip_of({"b.mp4": maker.clip()})})
    assert "to have its frames read" in next(vispipe.read("a.zip", step=1)).content.cause
    assert [item.content for item in vispipe.read("in/b.mp4", kind="video")] == ["in/b.mp4"]
    for options in {"step": 0}, {"step": 2, "fps": 1}, {"step": 1, "kind": "video"}:
        with pytest.raises(vispipe.ConfigError, match="step"):
            vispipe.read("in", **options)


def test_frames_have_their_index_and_time_and_the_job_their_choice(run, maker):
    put("in", {"a.mp4": maker.clip(30)})
    assert run("in", "--fps", 10)[0] == 0
    assert sources("out") == [f"in/a.mp4/{index}" for index in range(0, 30, 3)]
    assert [x["time"] for x in labels("out")] == pytest.approx(np.arange(10) / 10)
    assert_pixels("out", maker.decoded(maker.clip(30))[::3])
    for other in ("--fps", 5), ("--step", 3), ():
        code, _, said = run("in/a.mp4", "--resume", *other)
        assert code == 2 and "it had --fps 10" in said
    assert run("in", "--step", 30, "--keep", "time,folder", out="kept")[0] == 0
    assert labels("kept") == [{"time": 0, "folder": "in"}]
    put(".", {"a.png": PHOTO, "a.tar": tar_of({"a.png": PHOTO}), "t.csv": "path\na.png"})
    for name in "a.png", "a.tar", "t.csv":
        code, _, said = run(name, "--step", 30, out=f"{name}.out")
        assert (code, labels(f"{name}.out")) == (0, [{"time": None}]) and ".time" not in said


def test_no_packet_is_decoded_twice_or_again_on_resuming(run, maker, fed):
    put(".", {"a.mp4": maker.clip(120, keyframes=40)})
    arguments = "a.mp4", "--step", 1, "--batch-size", 4
    assert run(*arguments)[0] == 0
    assert len(fed) <= 125
    whole = results("out")
    unfinish("out", 90)
    fed.clear()
    assert run(*arguments, "--resume")[0] == 0
    assert len(fed) <= 45
    assert_same_results(results("out"), whole)
    fed.clear()
    assert run(*arguments, "--shard", "0/4", out="part")[0] == 0
    assert len(fed) <= 36


def test_damage_ends_a_video_and_the_job_goes_on(run, maker):
    data = maker.clip(60, container="matroska")
    put("in", {"a.mp4": data[: len(data) * 2 // 3], "b.mp4": b"text", "c.png": PHOTO})
    assert run("in", "--step", 2)[0] == 1
    *frames, cut, other, photo = lines("out")
    assert 5 < len(frames) < 30 and all("shard" in line for line in [*frames, photo])
    assert cut["source"] == "in/a.mp4" and " s on: " in cut["error"] and other["error"]
    assert_pixels("out", [*maker.decoded(data)[::2][: len(frames)], PAGES[0]])
    put("in", {"a.mp4": data, "b.mp4": data})
    assert run("in", "--step", 2, "--retry-failed")[0] == 0
    assert_pixels("out", [*maker.decoded(data)[::2]] * 2 + PAGES[:1])


def test_from_a_bad_picture_on_each_frame_fails_with_its_time(run, maker):
    valid = maker.clip(120, (96, 128))
    at = valid.index(max(maker.packets(valid)[46:51], key=len)) + 100  # in the fifth keyframe
    noise = np.random.default_rng(0).integers(1, 256, 300, np.uint8).tobytes()
    put("in", {"a.mp4": valid[:at] + noise + valid[at + 300 :], "b.png": PHOTO})
    assert run("in", "--step", 10, "--batch-size", 2)[0] == 1
    (error,) = {line["error"] for line in lines("out")[5:12]}
    assert error.startswith("it cannot be read from 1.667 s on")
    assert_pixels("out", [*maker.decoded(valid)[:50:10], PAGES[0]])


def test_kept_samples_come_whole_from_tiffs_of_bands_and_from_npy(run):
    tifffile = pytest.importorskip("tifffile")
    cubes = np.random.default_rng(0).integers(0, 1 << 16, (4, 9, 11, 6), np.uint16)
    put(".", {"in/notes.txt": "", "bands.toml": 'input = { samples = "keep" }\n' + BANDS})
    planes = np.moveaxis(cubes, -1, 1)
    tifffile.imwrite("in/a.tif", cubes[0], photometric="minisblack", planarconfig="contig")
    tifffile.imwrite("in/b.tif", planes[1], photometric="minisblack", planarconfig="separate")
    tifffile.imwrite("in/c.tif", planes[2], photometric="minisblack", metadata={"axes": "CYX"})
    np.save("in/d.npy", cubes[3])
    assert run("in", config="bands.toml")[0] == 0
    assert sources("out") == ["in/a.tif", "in/b.tif", "in/c.tif", "in/d.npy"]
    assert_pixels("out", cubes.astype(np.float32))


@pytest.mark.parametrize("setting", ['order = "bgr"', 'layout = "chw"'])
def test_what_a_config_says_of_arrays_leaves_rendered_pages_alone(cli, run, documents, setting):
    put(".", {"arrays.toml": f"input = {{ {setting} }}\n{PIXELS}"})
    put(".", {"plain.toml": PIXELS})
    plain, described = (
        json.loads(cli("stats", config, "in/b.pdf", "--device", "cpu", "--json")[1])
        for config in ("plain.toml", "arrays.toml")
    )
    assert described["mean"] == plain["mean"]
    assert run("in/b.pdf", config="arrays.toml")[0] == 0
    assert_pixels("out", rendered(FOLDER["b.pdf"]))

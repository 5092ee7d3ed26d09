"""`vispipe infer` on pages and frames, with their own decoders as oracles."""

import shutil
from pathlib import Path

import pytest
from support import encode
from support.document_maker import pdf, rendered, scans, tiff
from support.inference import function, pq, rows_of, summary
from support.jobs import keep_lines, put

PAGES = scans(5)


def test_images_pages_and_frames_give_the_same_rows_however_the_job_runs(cli, monkeypatch):
    pytest.importorskip("av")
    from support import video_maker

    clip = video_maker.clip(30)
    files = {"a.png": encode(PAGES[0], "PNG"), "b.pdf": pdf(3), "c.tif": tiff(PAGES), "d.mp4": clip}
    pixels = [PAGES[0], *rendered(pdf(3)), *PAGES, *video_maker.decoded(clip)[::6]]
    job = [*function(monkeypatch), "in", "--step", 6]
    put("in", files)
    summary(cli, *job, "-o", "whole", code=0)
    whole = rows_of("whole")
    assert [row["corner"] for row in whole] == [page[0, 0].tolist() for page in pixels]
    assert [row["time"] for row in whole] == pytest.approx([None] * 9 + [0, 0.2, 0.4, 0.6, 0.8])
    assert pq.read_table("whole/results").schema.field("time").type == "double"

    for count in 2, 9, 11:
        keep_lines(shutil.copytree("whole", f"cut{count}"), count)
        summary(cli, *job, "-o", f"cut{count}", "--resume", code=0)
        assert rows_of(f"cut{count}") == whole

    shared = []
    for number in range(3):
        summary(cli, *job, "-o", f"shards/{number}", "--shard", f"{number}/3", code=0)
        shared += rows_of(f"shards/{number}")
    assert sorted(shared, key=whole.index) == whole
    together = pq.read_table([str(x) for x in sorted(Path("shards").glob("*/results/*"))])
    assert together.schema.field("time").type == "double"

    put("in", {"b.pdf": pdf(3, b"secret"), "c.tif": files["c.tif"][:-700], "d.mp4": b"text"})
    summary(cli, *job, "-o", "mended", code=1)
    assert pq.read_table("mended/results").schema.field("time").type == "double"
    put("in", files)
    summary(cli, *job, "-o", "mended", "--retry-failed", code=0)
    assert rows_of("mended") == whole

"""Documents and loose files that share batches. The config's padding shows every batch's extent."""

import os
import pickle
import shutil
from collections import Counter

import pytest
from support import encode
from support.document_maker import pdf, scans, tiff
from support.jobs import PADDED, assert_same_results, keep_lines, lines, put, results, sources
from support.local_cluster import use_local_cluster

pytest.importorskip("pypdfium2")

PHOTOS = [encode(page, "PNG") for page in scans(5, seed=2)]


def sized(*heights):
    return pdf([(9, height, "", "") for height in heights])


# At a batch size of 3: three loose files, groups of 7, 5 and 3 inputs, and two loose files.
FILES = {
    **{"a.png": PHOTOS[0], "b.png": PHOTOS[1], "c.png": PHOTOS[2]},
    **{"d.pdf": sized(9, 4), "e.png": PHOTOS[3], "f.pdf": sized(3, 8, 5, 7)},
    **{"g.tif": tiff(scans(3))[:-400], "h.pdf": b"%PDF-1.4", "i.pdf": sized(11)},
    **{"j.png": PHOTOS[4], "k.pdf": sized(10), "l.png": b"text"},
    **{"m.png": PHOTOS[0], "n.png": PHOTOS[3]},
}


@pytest.fixture
def run(cli):
    put(".", {"c.toml": PADDED})
    put("in", FILES)

    def run(out, *more, inputs=("in",), size=3):
        arguments = "--device", "cpu", "--batch-size", size, "-o", out
        code, _, said = cli("run", "c.toml", *inputs, *arguments, *more)
        assert code in (0, 1), said
        return results(out)

    return run


def batches(folder):
    """The sources in each shard."""
    shards = {}
    for line in lines(folder):
        shards.setdefault(line.get("shard"), []).append(line["source"])
    return [names for shard, names in shards.items() if shard]


def test_short_documents_fill_batches_and_files(run, cli, monkeypatch):
    from support.inference import function, rows_of, summary

    put("many", {f"{n:02}.pdf": pdf(1) for n in range(0, 18, 2)})
    put("many", {f"{n:02}.png": PHOTOS[0] for n in range(1, 18, 2)})
    run("out", inputs=["many"], size=8)
    assert list(map(len, batches("out"))) == [8, 8, 2]
    model = function(monkeypatch, 'return {"batch": np.full(len(pixels), len(pixels))}')
    summary(cli, *model, "many", "-o", "answers", code=0)
    assert Counter(row["batch"] for row in rows_of("answers")) == {4: 16, 2: 2}


@pytest.mark.parametrize(
    ("size", "more"),
    [(3, ()), (5, ("--max-shard-bytes", 1)), (7, ("--max-shard-bytes", 1, "--ray", "here"))],
    ids=["whole batches", "parts of batches", "on a cluster"],
)
def test_a_resume_from_any_line_cuts_the_same_batches(run, monkeypatch, size, more):
    whole = run("whole", *more[:2], size=size)
    assert len(whole) == 20
    use_local_cluster(monkeypatch)
    for count in range(len(whole) + 1):
        keep_lines(shutil.copytree("whole", f"out{count}"), count)
        assert_same_results(run(f"out{count}", "--resume", *more, size=size), whole)
        assert batches(f"out{count}") == batches("whole")


@pytest.mark.parametrize("more", [(), ("--ray", "here")], ids=["here", "cluster"])
def test_a_batch_that_a_stop_has_cut_is_made_whole_again(run, monkeypatch, more):
    whole = run("whole", size=5)
    use_local_cluster(monkeypatch)
    lengths = [len(run("out", "--resume", "--on-error", "stop", *more, size=5)) for _ in range(4)]
    failures = [n for n, (_, result) in enumerate(whole, 1) if isinstance(result, str)]
    assert lengths == [*failures, len(whole)]
    assert_same_results(results("out"), whole)


def test_files_may_follow_any_file_and_a_finished_document_may_go(run):
    run("whole")
    names = [f"in/{name}" for name in FILES]
    for count in range(1, len(names) + 1):
        run("out", "--resume", inputs=names[:count])
    assert sources("out") == sources("whole")
    run("gone", inputs=names[:4])
    os.remove("in/d.pdf")
    run("gone", "--resume", inputs=names)
    assert sources("gone") == sources("whole")


def test_a_cluster_cuts_a_group_within_and_between_its_files(run, monkeypatch):
    whole = run("whole", size=7)
    put("long", {"a.pdf": sized(*range(3, 11)), "b.tif": FILES["g.tif"], "c.pdf": b"%PDF-1.4"})
    put("long", {"d.pdf": sized(*range(3, 12))})
    long = run("long-whole", inputs=["long"], size=4)
    begun = use_local_cluster(monkeypatch)
    assert_same_results(run("long-out", "--ray", "here", inputs=["long"], size=4), long)
    tasks = [pickle.loads(row["part"]) for row in begun]
    starts = [(task.first, task.span.start) for task in tasks]
    assert starts == [(0, 0), (0, 4), (1, 0), (3, 0), (3, 4), (3, 8)]
    assert_same_results(run("out", "--ray", "here", size=7), whole)
    for number in range(3):
        arguments = {"inputs": ["long"], "size": 4}
        here = run(f"here{number}", "--shard", f"{number}/3", **arguments)
        there = run(f"there{number}", "--shard", f"{number}/3", "--ray", "here", **arguments)
        assert_same_results(there, here)
    shared = [source for number in range(3) for source in sources(f"here{number}")]
    assert sorted(shared) == sorted(sources("long-whole"))


@pytest.mark.parametrize(
    "changes",
    [
        {"d.pdf": sized(12, 3, 6)},
        {"f.pdf": sized(12), "k.pdf": sized(3, 4)},
        {"e.png": encode(scans(1)[0].repeat(4, 0), "PNG")},
        {"h.pdf": sized(13, 3)},
    ],
    ids=["longer", "two", "loose", "mended"],
)
def test_a_change_redoes_only_its_group_as_a_new_job_would(run, changes):
    run("out")
    before = {line["source"]: line.get("shard") for line in lines("out")}
    put("in", changes)
    assert_same_results(run("out", "--resume"), run("new"))
    assert batches("out") == batches("new")
    after = {line["source"]: line.get("shard") for line in lines("out")}
    groups = {list(FILES).index(name) // 3 for name in changes}
    kept = tuple(f"in/{name}" for n, name in enumerate(FILES) if n // 3 not in groups)
    assert all(after[source] == before[source] for source in before if source.startswith(kept))


def test_a_lost_shard_of_a_group_is_made_again(run):
    whole = run("out")
    os.remove(f"out/{lines('out')[7]['shard']}")
    assert_same_results(run("out", "--resume"), whole)


@pytest.mark.parametrize("more", [(), ("--ray", "here")], ids=["here", "cluster"])
def test_retried_documents_share_batches(run, monkeypatch, more):
    run("out", size=4)
    put("in", {"g.tif": tiff(scans(3)), "h.pdf": sized(5, 6), "l.png": PHOTOS[1]})
    run("new")
    use_local_cluster(monkeypatch)
    run("out", "--retry-failed", *more, size=4)
    assert sources("out") == sources("new")
    assert ["in/g.tif/2", "in/h.pdf/0", "in/h.pdf/1", "in/l.png"] in batches("out")

"""format-1/ holds a job's inputs and two outputs that release 0.1.0 wrote. Never remake them."""

import json
import shutil
from pathlib import Path

import pytest
from support.jobs import assert_same_results, put, results, snapshot

import vispipe

ARGUMENTS = ["run", "config.toml", "in", "a.tar.gz", "--device", "cpu"]


@pytest.fixture(autouse=True)
def stored(cli, tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)
    assert cli(*ARGUMENTS, "--batch-size", 2, "-o", "today")[0] == 1


@pytest.mark.parametrize(("folder", "count"), [("finished", 8), ("unfinished", 5)])
def test_they_open(folder, count):
    expected = [result for result in results("today") if not isinstance(result[1], str)][:count]
    assert_same_results(list(vispipe.read_output(folder)), expected)
    assert [columns for *_, columns in vispipe.read_output(folder, columns=True)] == [{}] * count


@pytest.mark.parametrize(("folder", "count"), [("finished", 10), ("unfinished", 7)])
def test_they_resume(cli, folder, count):
    before = snapshot(folder)
    code, out, err = cli(*ARGUMENTS, "-o", folder, "--resume", "--json")
    assert (code, json.loads(out)["resumed"], "changed" in err) == (1, count, False)
    assert_same_results(results(folder), results("today"))
    assert snapshot(folder)["manifest.jsonl"].startswith(before["manifest.jsonl"])
    assert snapshot(folder)["job.json"] == Path("finished/job.json").read_bytes()


def test_their_failures_are_retried(cli):
    put("in", {"0001.png": Path("in/0000.png").read_bytes()})
    assert cli(*ARGUMENTS, "-o", "finished", "--retry-failed")[0] == 1
    actual, expected = results("finished"), results("today")
    assert_same_results([("in/0000.png", actual.pop(1)[1])], expected[:1])
    assert_same_results(actual, expected[:1] + expected[2:])


@pytest.mark.parametrize("folder", ["finished", "unfinished"])
def test_they_resume_without_the_files_that_they_left_out(cli, folder):
    put("in", dict.fromkeys(["0000", "0002.pcx"], Path("in/0000.png").read_bytes()))
    Path(folder, "shard-000000.safetensors").write_bytes(b"cut short")
    code, out, _ = cli(*ARGUMENTS, "-o", folder, "--resume", "--json")
    assert (code, json.loads(out)["left_out_by_ending"][".pcx"]) == (1, 1)
    assert_same_results(results(folder), results("today"))

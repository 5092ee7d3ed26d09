"""Requests arrive as they were given, and a transfer's failure is never blamed on the input."""

import errno
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest
from support.jobs import (
    IMAGES,
    PIXELS,
    assert_same_results,
    lines,
    pictures,
    put,
    results,
    tar_of,
    zip_of,
)
from support.servers import sftp_server, web_server

import vispipe
from vispipe.base import files
from vispipe.jobs.storage import folders
from vispipe.sources import entries, search
from vispipe.sources.remote import retries, urls
from vispipe.sources.remote.client import Client

pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")
FILES = pictures(12)
PICTURE = FILES["0000.png"]
BODIES = {
    "a.png": PICTURE,
    "a.tar": tar_of(FILES),
    "a.tgz": tar_of(FILES, "gz"),
    "a.tar.bz2": tar_of(FILES, "bz2"),
    "a.zip": zip_of(FILES),
}


@pytest.fixture
def web(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    with web_server() as server:
        server.files |= {f"/{name}": body for name, body in BODIES.items()}
        yield server


@pytest.fixture
def run(cli, tmp_path):
    put(tmp_path, BODIES | {"c.toml": PIXELS})
    return lambda *more, o="out": cli("run", "c.toml", "--device", "cpu", "-o", o, *more)


def fetched(*names):
    return [entry.content for entry in entries.entries(names, IMAGES)]


def assert_same_tensors(folder, other):
    assert_same_results(*([("", x) for _, x in vispipe.read_output(f)] for f in (folder, other)))


@pytest.mark.parametrize("name", BODIES)
def test_transient_errors_are_tried_again(web, name):
    for mishaps in ([], ["cut", "drop", "cut"], [408, 429, 500, 502, 503]):
        web.mishaps[f"/{name}"], web.requests[:] = list(mishaps), []
        assert fetched(f"{web.url}/{name}") == ([PICTURE] if name == "a.png" else [*FILES.values()])
        assert web.requests == [("GET", f"/{name}")] * (len(mishaps) + 1)


def test_only_silence_ends_a_transfer(web):
    web.mishaps["/a.tar"] = ["stall"]
    # There are many retries, so that a slow machine cannot fail them all.
    items = vispipe.read(f"{web.url}/a.tar", timeout=0.3, retries=50)
    assert [item.content for item in items] == [*FILES.values()]
    with urls.located(web.url, Client(timeout=0.3)) as (system, _):
        assert system._session.timeout.total is None


def test_pauses_grow(web, monkeypatch):
    pauses, web.mishaps["/a.tar"] = [], [503] * 9
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.5)
    monkeypatch.setattr(time, "sleep", pauses.append)
    with pytest.raises(retries.UnavailableError, match="503"):
        fetched(f"{web.url}/a.tar")
    assert pauses == [0.5, 1, 2, 4, 8]


def test_a_large_tar_is_streamed_past_what_is_not_wanted(web):
    clutter = np.random.default_rng(0).bytes(3 << 20)
    for compression in ("", "gz"):
        web.files["/b.tar"] = tar_of({"a.png": b"1", "b.bin": clutter, "c.png": b"2"}, compression)
        web.mishaps["/b.tar"] = ["cut"]
        assert fetched(f"{web.url}/b.tar") == [b"1", b"2"]


def test_an_archive_that_changes_between_tries(web):
    web.files["/b.tar"] = tar_of({"a.png": b"1", "b.png": bytes(8 << 20)})
    web.mishaps["/b.tar"] = ["cut"]
    inputs = entries.entries([f"{web.url}/b.tar"], IMAGES)
    assert next(inputs).content == b"1"
    web.files["/b.tar"] = tar_of(FILES)
    with pytest.raises(retries.UnavailableError, match="changed"):
        next(inputs)


def test_lasting_faults_are_the_inputs_at_once(web):
    web.files["/cut.tar"], web.mishaps["/a.png"] = BODIES["a.tar"][:100], [403]
    errors = fetched(*(f"{web.url}/{name}" for name in ("gone.png", "a.png", "b.zip", "cut.tar")))
    for error, word in zip(errors, ["404", "403", "404", "damaged"], strict=True):
        assert type(error) is vispipe.InputError and word in error.cause
    assert len(web.requests) == 4


@pytest.mark.parametrize("name", ["a.png", "a.tar", "a.zip"])
def test_a_failure_that_lasts_leaves_the_job_to_resume(web, run, cli, name):
    inputs = ["a.tgz", f"{web.url}/{name}", "a.png", "--batch-size", 4]
    web.mishaps[f"/{name}"] = ["cut"] * 99
    code, _, err = run(*inputs)
    assert (code, f"{web.url}/{name}: the request failed" in err, "--resume" in err) == (2, 1, 1)
    assert len(lines("out")) >= 12 and not any("error" in line for line in lines("out"))
    assert not json.loads(Path("out/job.json").read_text())["complete"]
    assert cli("stats", "c.toml", *inputs[:3])[:2] == (2, "")

    assert run(*inputs, "--skip-unavailable", o="skipped")[0] == 1
    assert [line["source"] for line in lines("skipped") if "error" in line] == [inputs[1]]
    assert lines("skipped")[-1]["source"] == "a.png"

    web.mishaps.clear()
    assert run(*inputs, "--resume")[0] == run(*inputs, o="whole")[0] == 0
    assert_same_results(results("out"), results("whole"))


def test_a_signed_url_arrives_byte_for_byte(web):
    signed = "/a%2Fb/../%7E::c.png?scope=2020%2Feu%2fget&signature=q%2Bw%3D+[1]"
    web.files |= {signed: b"1", "/moved.png": web.url + signed, "/%C3%A9%20b.png": b"2"}
    for target, data in {signed: b"1", "/moved.png": b"1", "/é b.png": b"2"}.items():
        assert fetched(web.url + target) == [data]
    assert [path for _, path in web.requests] == [signed, "/moved.png", signed, "/%C3%A9%20b.png"]


def test_the_proxy_variables(web, monkeypatch):
    with web_server() as proxy:
        proxy.files[f"{web.url}/a.png"] = b"through the proxy"
        monkeypatch.setenv("http_proxy", proxy.url)
        assert fetched(f"{web.url}/a.png") == [b"through the proxy"]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert fetched(f"{web.url}/a.png") == [PICTURE]


def test_sftp(run, tmp_path, monkeypatch):
    paramiko = pytest.importorskip("paramiko")
    monkeypatch.setenv("HOME", str(tmp_path))  # the client must find no keys, and no agent
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    put(tmp_path / "in", pictures(2))
    names = ["in", "a.tgz", "a.zip", "gone.png"]
    with sftp_server(paramiko, tmp_path) as server:
        server.drops += [f"{tmp_path}/in/0001.png", f"{tmp_path}/a.tgz"]
        code, _, err = run(*(f"{server.url}/{name}" for name in names), o=f"{server.url}/out")
        assert (code, server.drops, run(*names, o="whole")[0]) == (1, [], 1), err
        assert_same_tensors(f"{server.url}/out", "whole")
        os.utime("in/0001.png", (1, 1))
        err = run(*(f"{server.url}/{name}" for name in names), "--resume", o=f"{server.url}/out")[2]
        assert ("1 input file(s) have changed" in err, "word" in err) == (True, False)
    assert [line["error"] for line in lines("out") if "error" in line] == [os.strerror(2)]


@pytest.mark.parametrize("replaces", [True, False])
def test_a_dropped_link_leaves_the_files_on_a_server_whole(tmp_path, monkeypatch, replaces):
    paramiko = pytest.importorskip("paramiko")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    os.mkdir(out := tmp_path / "out")
    with sftp_server(paramiko, tmp_path) as server:
        folder, server.replaces = folders.folder_at(f"{server.url}/out"), replaces
        assert "word" not in f"{folder!r} {folder.name}"
        for content in (b"first", b"second"):
            folder.write("job.json", [content])
        assert (os.listdir(out), folder.read("job.json")) == (["job.json"], b"second")
        server.drops.append("*job.json*")
        with pytest.raises(OSError):
            folder.write("job.json", [b"third"])
        assert (out / "job.json").read_bytes() == b"second"
        os.rename(out / "job.json", out / ".job.json.old")  # as between two renames
        assert (folder.sizes()["job.json"], folder.read("job.json")) == (6, b"second")


def test_redirects_with_spaces_and_long_headers(web):
    web.files |= {"/moved.png": "/my photo.png", "/my%20photo.png": b"1"}
    web.headers["Content-Security-Policy"] = "x" * 20_000
    assert fetched(f"{web.url}/moved.png") == [b"1"]


@pytest.mark.parametrize("name", ["a.png", "a.tar"])
@pytest.mark.parametrize("is_signed", [False, True], ids=["by HEAD", "by GET"])
def test_a_file_that_changes_on_its_server_is_done_again(web, run, name, is_signed):
    def resumed():
        web.mishaps[f"/{name}"] = [403] * is_signed  # a signature holds for one method
        return json.loads(run(f"{web.url}/{name}", "a.png", "--resume", "--json")[1])["resumed"]

    web.headers["ETag"] = "1"
    assert run(f"{web.url}/{name}", "a.png")[0] == 0
    assert resumed() == len(lines("out"))
    web.headers["ETag"] = "2"
    assert resumed() < len(lines("out"))


@pytest.mark.parametrize(
    ("code", "kind", "is_transient"),
    [
        ("400", OSError, True),
        ("InvalidToken", OSError, True),
        ("InvalidAccessKeyId", PermissionError, True),
        ("AccessDenied", PermissionError, False),
        ("InvalidBucketName", OSError, False),
    ],
)
def test_bad_credentials_are_not_the_files_fault(code, kind, is_transient):
    cause = Exception()
    cause.response = {"Error": {"Code": code}}
    with pytest.raises(OSError) as caught, urls.as_os_errors("s3://bucket/a.png"):
        raise kind(errno.EINVAL, "refused") from cause
    assert files.is_transient(caught.value) == is_transient


def test_urls_are_joined_with_slashes(monkeypatch):
    monkeypatch.setattr(os.path, "join", lambda *parts: "\\".join(parts))
    with urls.located("memory://slashes") as (system, path):
        system.pipe_file(f"{path}/a/b.png", b"")
    for given in ("memory://slashes", "memory://slashes/*/*.png"):
        assert search.find_any([given], "image") == ["memory://slashes/a/b.png"]

"""URLs, against servers that the tests start on the loopback address."""

import functools
import http.server
import json
import os
import sys
import threading
import uuid

import pytest
from support.jobs import (
    IMAGES,
    PIXELS,
    assert_same_results,
    data_sets,
    mixed_job,
    paused,
    pictures,
    put,
    results,
    tar_of,
    zip_of,
)

import vispipe
from vispipe.jobs.storage import buckets, folders
from vispipe.sources import entries, search

fsspec = pytest.importorskip("fsspec")
FILES = pictures(3)


@pytest.fixture(scope="module")
def endpoint():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(endpoint, monkeypatch):
    """The file system and a new bucket. The client must look nowhere else for keys or servers."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    system, bucket = fsspec.filesystem("s3", use_listings_cache=False), f"s3://{uuid.uuid4().hex}"
    system.mkdir(bucket)
    return system, bucket


@pytest.fixture
def website(tmp_path, monkeypatch):
    """It serves no ranges of bytes."""
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/cut.png":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Length", "1000")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def successes(folder):
    return [(source, output) for source, output in results(folder) if not isinstance(output, str)]


def test_from_a_bucket_to_a_bucket(cli, s3, tmp_path):
    (system, bucket), arguments = s3, mixed_job(tmp_path, 6)
    put(tmp_path, {"in/x y/[a].PNG": FILES["0000.png"], "in/._a.png": b"", "in/a.txt": b""})
    cli("run", *arguments, "-o", "whole")
    for path in [*(tmp_path / "in").rglob("*.*"), tmp_path / "a.tar", tmp_path / "b.zip"]:
        system.pipe_file(f"{bucket}/{path.relative_to(tmp_path)}", path.read_bytes())
    arguments[1:5] = [f"{bucket}/{name}" for name in arguments[1:5]]
    system.pipe_file(f"{bucket}/in/out/preview.png", b"")
    assert cli("run", *arguments, "-o", f"{bucket}/in/out/")[0] == 1
    system.rm_file(f"{bucket}/in/out/preview.png")
    system.get(f"{bucket}/in/out/", "copy", recursive=True)
    assert_same_results(results("copy"), [(f"{bucket}/{s}", x) for s, x in results("whole")])
    assert_same_results(list(vispipe.read_output(f"{bucket}/in/out")), successes("copy"))
    code, _, err = cli("run", *arguments, "-o", f"{bucket}/in/out")
    assert (code, "already holds" in err) == (2, True)
    assert cli("run", "c.toml", "b.zip", "-o", f"{bucket}/in/out", "--overwrite")[0] == 0
    assert len(system.ls(f"{bucket}/in/out")) == 3


def test_a_table_in_a_bucket(cli, s3, tmp_path):
    (system, bucket), (config, table, _, *flags) = s3, data_sets(tmp_path, 12)
    cli("run", config, table, *flags, "-o", "whole")
    system.put_file(table, f"{bucket}/set.parquet/{table}")
    arguments = ["run", config, f"{bucket}/set.parquet", *flags, "-o", "out", "--resume"]
    assert cli(*arguments)[0] == 1
    expected = [(f"{bucket}/set.parquet/{name}", output) for name, output in results("whole")]
    assert_same_results(results("out"), expected)
    system.pipe_file(f"{bucket}/set.parquet/{table}", b"another size")
    assert "have changed" in cli(*arguments)[2]


def test_patterns_and_missing_objects(cli, s3):
    system, bucket = s3
    for name in ("a/1.png", "a/b/2.png", "a/[1].png", "s-0.tar"):
        system.pipe_file(f"{bucket}/{name}", tar_of(FILES))
    for given, expected in {
        "a/*.png": ["a/1.png", "a/[1].png"],
        "**/2.png": ["a/b/2.png"],
        "a/[1].png": ["a/[1].png"],
        "*.tar": ["s-0.tar"],
    }.items():
        assert search.find_any([f"{bucket}/{given}"], "image") == [
            f"{bucket}/{x}" for x in expected
        ]
    files = search.find_any([bucket + "/s-{0..1}.tar", f"{bucket}/gone.png"], "image")
    inputs = list(entries.entries(files, IMAGES))
    assert [entry.content for entry in inputs[:3]] == list(FILES.values())
    assert [entry.content.cause for entry in inputs[3:]] == ["No such file or directory"] * 2
    code, _, err = cli("run", "clip", f"{bucket}/a", "-o", f"{bucket}-gone/out")
    assert (code, "cannot write to" in err) == (2, True)


def test_a_killed_job_in_a_bucket(cli, s3, tmp_path, monkeypatch):
    (system, bucket), arguments = s3, mixed_job(tmp_path, 100)
    out = f"{bucket}/out"
    cli("run", *arguments, "-o", "whole")
    process = paused(tmp_path, 50, *arguments, "-o", out)
    process.kill()
    process.communicate()
    assert system.exists(f"{out}/.vispipe-lock")
    summary = json.loads(cli("run", *arguments, "-o", out, "--resume", "--json")[1])
    assert 0 < summary["resumed"] < summary["inputs"]
    system.get(f"{out}/", "copy", recursive=True)
    assert_same_results(results("copy"), results("whole"))


def test_a_lease_keeps_others_out_until_it_is_not_renewed(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "RENEW_SECONDS", 0.02)
    put(tmp_path, FILES | {"c.toml": PIXELS})
    folder = folders.folder_at(f"memory://{uuid.uuid4().hex}/out")
    arguments = ["run", "c.toml", "0000.png", "-o", folder.name, "--overwrite"]
    with folder.lock():
        code, _, err = cli(*arguments)
        assert (code, "in use by another run" in err) == (2, True)
    monkeypatch.setattr(buckets, "RENEW_SECONDS", 3600)
    with folder.lock() as manifest:
        folder.write(".vispipe-lock", [b'{"host": "elsewhere", "pid": 1, "run": "other"}'])
        with pytest.raises(vispipe.Error, match="taken over"):
            manifest.append(b"{}\n")
    monkeypatch.setattr(buckets, "RENEW_SECONDS", 0.02)
    monkeypatch.setattr(buckets, "EXPIRE_SECONDS", 0.1)
    assert cli(*arguments)[0] == 0
    assert [source for source, _ in vispipe.read_output(folder.name)] == ["0000.png"]


def test_a_lease_is_not_lost_to_its_own_renewal(monkeypatch):
    """SFTP, unlike an object store, shows a file empty while it is being written."""
    is_empty, may_finish, write = threading.Event(), threading.Event(), buckets.Lease._write

    def write_slowly(lease, count, *mode):
        if count == 1:
            lease.bucket.write(".vispipe-lock", [])
            is_empty.set()
            may_finish.wait(60)
        write(lease, count, *mode)

    class Guard:
        """A lock that lets the renewal finish once another thread has come to wait for it."""

        lock = threading.RLock()

        def __enter__(self):
            if is_empty.is_set():
                may_finish.set()
            self.lock.acquire()

        def __exit__(self, *details):
            self.lock.release()

    monkeypatch.setattr(buckets, "RENEW_SECONDS", 0.001)
    monkeypatch.setattr(buckets.Lease, "_write", write_slowly)
    monkeypatch.setattr(buckets, "RLock", Guard)
    folder = folders.folder_at(f"memory://{uuid.uuid4().hex}/out")
    with folder.lock() as manifest:
        assert is_empty.wait(60)
        try:
            manifest.append(b"{}\n")
        finally:
            may_finish.set()
    assert folder.read("manifest.jsonl") == b"{}\n"


def test_a_failed_download_fails_alone(cli, website, tmp_path):
    put(tmp_path, FILES | {"c.toml": PIXELS, "a.tgz": tar_of(FILES, "gz"), "a.zip": zip_of(FILES)})
    names = ["0000.png?size=[1]", "gone.png", "cut.png", "0001.png", "a.tgz?key=1", "a.zip"]
    put(tmp_path, {"list": "\n".join(f"{website}/{name}" for name in names)})
    flags = ["--files-from", "list", "--retries", 0, "--skip-unavailable"]
    assert cli("run", "c.toml", *flags, "-o", f"file://{tmp_path}/out")[0] == 1
    cli("run", "c.toml", "0000.png", "0001.png", "a.tgz", "a.zip", "-o", "whole")
    outputs = results("out")
    (_, gone), (_, cut) = outputs.pop(1), outputs.pop(1)
    assert "404" in gone and cut.startswith("the request failed")
    assert_same_results([("", x) for _, x in outputs], [("", x) for _, x in results("whole")])
    assert_same_results(list(vispipe.read_output(f"{website}/whole")), results("whole"))


@pytest.mark.parametrize(
    ("url", "absent", "message"),
    [
        ("s3://bucket/a", "fsspec", "pip install s3fs"),
        ("memory://a.png", "fsspec", "pip install fsspec"),
        ("nonesuch://a", "nothing", "fsspec knows no nonesuch://"),
    ],
)
def test_a_missing_package_is_named(cli, tmp_path, monkeypatch, url, absent, message):
    put(tmp_path, FILES)
    monkeypatch.setitem(sys.modules, absent, None)
    for arguments in ([url, "-o", "out"], ["0000.png", "-o", url]):
        code, _, err = cli("run", "clip", *arguments)
        assert (code, message in err) == (2, True)

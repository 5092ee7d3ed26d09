"""Lists of URLs: how many are fetched at once, with which headers, and past dead links."""

import gzip
import subprocess
import sys
import threading

import pytest
from support import child_environment
from support.jobs import PIXELS, lines, pictures, put, snapshot, tar_of
from support.servers import web_server

import vispipe
from vispipe.sources import downloads
from vispipe.sources.remote import retries

pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")
SECRET = "s3cr3t-w0rd"
PICTURE = pictures(1)["0000.png"]


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    with web_server() as server:
        server.files |= {f"/{n}.png": b"%d" % n for n in range(100)}
        server.urls = [server.url + target for target in server.files]
        yield server


def contents(inputs, **options):
    return [item.content for item in vispipe.read(inputs, **options)]


@pytest.mark.parametrize("count", [1, 3])
def test_so_many_are_fetched_at_once(web, count):
    together, running, most = threading.Barrier(count), [], []

    def answer(target):
        running.append(target)
        most.append(len(running))
        together.wait(60)
        running.remove(target)

    web.on_request = answer
    assert contents(web.urls[:12], downloads=count) == [b"%d" % n for n in range(12)]
    assert max(most) == count


def test_few_are_fetched_before_they_are_wanted(web):
    items = vispipe.read(web.urls, downloads=1)
    assert next(items).content == b"0"
    items.close()
    assert len(web.requests) <= 3


def test_the_rest_is_fetched_while_dead_links_wait(web, monkeypatch, tmp_path):
    now = [0]  # the clock stands still until the last link has been asked for
    monkeypatch.setattr(downloads, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.01)
    web.on_request = lambda target: now.__setitem__(0, now[0] + (target == "/99.png"))
    web.mishaps |= {"/0.png": [503] * 9, "/1.png": [503], "/50.png": [503] * 9}
    rows = [f"{n},{url}\nnull," for n, url in enumerate(web.urls)]
    put(tmp_path, {"t.csv": "\n".join(["id,url", *rows])})
    actual = contents(tmp_path / "t.csv", downloads=1, retries=1)[::2]
    assert [target for _, target in web.requests[:100]] == list(web.files)
    assert "503" in actual.pop(50).cause and "503" in actual.pop(0).cause
    assert actual == [b"%d" % n for n in range(100) if n % 50]


@pytest.mark.parametrize("mishaps", [[], [503, "cut", 503]])
def test_memory_is_bounded_and_the_wanted_one_always_gets_through(web, monkeypatch, mishaps):
    monkeypatch.setattr(downloads, "MAX_AHEAD_BYTES", 1 << 20)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.03)
    web.files = dict.fromkeys(web.files, bytes(3 << 20))
    web.mishaps |= {"/0.png": list(mishaps), "/5.png": list(mishaps)}
    held, count = [], downloads._Window._count

    def counting(window, slot, size):
        count(window, slot, size)
        held.append(window.held_bytes)

    monkeypatch.setattr(downloads._Window, "_count", counting)
    assert contents(web.urls[:16], downloads=4) == [bytes(3 << 20)] * 16
    # The bound, a piece for each thread, the wanted file, and one that made way for it.
    assert max(held) <= (1 + 4 + 3 + 3) << 20


def test_headers_go_only_to_the_host_that_was_named(web):
    headers = {"Authorization": f"Bearer {SECRET}", "X-Api-Key": SECRET}
    with web_server() as other:
        other.files["/b.png"] = b"other"
        web.files |= {"/here.png": "/0.png", "/away.png": f"{other.url}/b.png"}
        web.files["/a.tar"] = tar_of({"a.png": b"member"})
        inputs = [f"{web.url}/{name}" for name in ("here.png", "away.png", "a.tar")]
        assert contents(inputs, headers=headers) == [b"0", b"other", b"member"]
    assert [(sent["Authorization"], sent["X-Api-Key"]) for _, sent in web.received] == [
        tuple(headers.values())
    ] * 4
    ((_, sent),) = other.received
    assert SECRET not in str(sent) and web.url not in str(sent)
    assert sent["User-Agent"].startswith("vispipe")
    contents(web.urls[0], headers={"user-agent": "mine"})
    sent = web.received[-1][1]
    assert (sent.get_all("User-Agent"), sent["X-Api-Key"]) == (["mine"], None)


def test_a_job_sends_its_headers_and_never_shows_them(web, cli):
    put(".", {"c.toml": PIXELS, "t.csv": "\n".join(web.urls[:2])})
    web.files["/0.png"] = PICTURE
    web.mishaps["/1.png"], web.phrase = [403], f"no access for {SECRET}"
    run = ["run", "c.toml", "t.csv", "--device", "cpu", "-o", "out", "--resume", "--json"]
    shown = []
    for _ in range(2):
        code, *streams = cli(*run, "--header", f"X-Key: Bearer {SECRET}", "--downloads", 2)
        shown += streams
        assert (code, "403, no access for ..." in lines("out")[1]["error"]) == (1, True)
    assert [sent["X-Key"] for _, sent in web.received] == [f"Bearer {SECRET}"] * 3
    for wrong in ([SECRET], [f"X-Key: {SECRET}\r\nA: b"], ["X-Key:", SECRET], [f"a {SECRET}: b"]):
        code, *streams = cli(*run, "--header", *wrong)
        shown += streams
        assert (code, "header 1 needs" in streams[1]) == (2, True)
    assert SECRET not in f"{shown} {snapshot('out')}"


def test_python_can_exit_while_downloads_wait_for_room(web):
    web.files |= {f"/{n}.png": bytes(3 << 20) for n in range(1, 9)}
    code = f"""
import vispipe.sources.downloads
vispipe.sources.downloads.MAX_AHEAD_BYTES = 1000
items = vispipe.read({web.urls[:9]})
print(next(items).content)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=child_environment(), timeout=60
    )
    assert output.split() == [b"b'0'"]


def test_a_text_table_on_the_web_goes_on_after_a_cut(web):
    rows = "".join(f"{n}.png,{'x' * 50_000}\n" for n in range(60))
    web.files["/t.csv"] = rows.encode()
    web.files["/t.csv.gz"] = gzip.compress(rows.encode())
    for name in ("/t.csv", "/t.csv.gz"):
        web.mishaps[name] = ["cut"]
        assert contents(web.url + name) == [b"%d" % n for n in range(60)]

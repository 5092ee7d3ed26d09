"""The pages of PDFs and the processes that render them, with pypdfium2 itself as the oracle."""

import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import assert_same_bits, child_environment
from support.document_maker import drawing, pdf, rendered
from support.jobs import put
from support.threads import eventually

import vispipe
from vispipe import ConfigError, InputError
from vispipe.sources.documents import pdf_ahead, pdf_processes

pytest.importorskip("pypdfium2")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
PLAIN = 40, 50, drawing(0), ""
# It fills a large page with a blend so often that it would take minutes.
ENDLESS = 2000, 2000, "/G gs " + "0 0 m 2000 9 l 1990 2000 l 0 1990 l f " * 20_000, ""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def asked(monkeypatch):
    """The file and the page of each request that any worker gets."""
    requests, ask = [], pdf_processes._Worker.ask

    def spy(worker, request):
        requests.append((os.path.basename(request.path), request.page))
        return ask(worker, request)

    monkeypatch.setattr(pdf_processes._Worker, "ask", spy)
    return requests


def contents(data, **options):
    put(".", {"a.pdf": data})
    return [item.content for item in vispipe.read("a.pdf", **options)]


def assert_pages(actual, expected):
    for page, pixels in zip(actual, expected, strict=True):
        assert not isinstance(page, InputError), page
        assert_same_bits(page, pixels)


def is_quiet():
    return all(thread.name != "vispipe-pdf" for thread in threading.enumerate())


@pytest.mark.parametrize("dpi", [144, 72, 100.5, 300])
def test_pages_equal_pypdfium2s(dpi):
    note = "<</Subtype/Square/Rect[2 2 30 30]/C[0 1 0]/F 4>>"
    field = "<</Subtype/Widget/FT/Tx/T(a)/V(text)/DA(/F 9 Tf)/Rect[2 32 38 48]/F 4>>"
    pages = [
        PLAIN,
        (33.33, 71.9, drawing(1), "/Rotate 90"),
        (60, 60, drawing(2), "/CropBox[5 5 41 33]"),
        (40, 50, drawing(0), f"/Annots[{note}{field}]"),
        (900, 700, drawing(4), ""),  # larger than the room that a page gets at first
        PLAIN,
    ]
    data = pdf(pages, catalog=f"/AcroForm<</Fields[{field}]/NeedAppearances true>>")
    expected = rendered(data, dpi)
    assert_pages(contents(data, **({} if dpi == 144 else {"dpi": dpi})), expected)
    assert (expected[0] != expected[3]).any()


def test_many_files_come_in_order_and_each_page_is_rendered_once(asked):
    files = {f"{n:02}\udcff é.pdf": pdf(1 + n * 5 % 13) for n in range(12)}
    put("in", files)
    items = list(vispipe.read("in"))
    pages = {name: rendered(data) for name, data in files.items()}
    names = [f"in/{name}/{n}" for name in files for n in range(len(pages[name]))]
    assert [item.name for item in items] == names
    assert_pages([item.content for item in items], [x for name in files for x in pages[name]])
    assert len(asked) == len(set(asked))
    assert sum(page is not None for _, page in asked) == len(items)


def test_files_of_one_page_take_one_request_each(asked):
    places = 4 * pdf_processes.pool().size
    put("in", {f"{n:04}.pdf": pdf(1) for n in range(places + 9)})
    assert len(list(vispipe.read("in"))) == places + 9
    # The first ones are opened before any is known to be short.
    assert sorted(asked, key=lambda request: request[0])[-9:] == [
        (f"{n:04}.pdf", 0) for n in range(places, places + 9)
    ]


@on_linux
def test_any_file_may_follow_files_of_one_page(monkeypatch):
    send = pdf_processes._Worker._send

    def crashing(worker, message):
        if message.get("page") == 0 and message["path"].endswith("crash.pdf"):
            worker.process.send_signal(signal.SIGSEGV)
            worker.process.wait()
        send(worker, message)

    monkeypatch.setattr(pdf_processes._Worker, "_send", crashing)
    large = pdf([(900, 700, drawing(4), ""), PLAIN])
    (plain,) = rendered(pdf([PLAIN]))
    cases = {
        "long": (pdf(5), {f"/{n}": page for n, page in enumerate(rendered(pdf(5)))}),
        "large": (large, {f"/{n}": page for n, page in enumerate(rendered(large))}),
        "damaged": (pdf([None, PLAIN]), {"/0": "the page is damaged", "/1": plain}),
        "crash": (pdf([PLAIN, PLAIN]), {"/0": "crashed the PDF renderer", "/1": plain}),
        "locked": (pdf(1, b"secret"), {"": "needs a password"}),
        "empty": (pdf(0), {"": "has no pages"}),
    }
    short = {"short": (pdf([PLAIN]), {"/0": plain})}
    files, expected = {}, {}
    for case in cases.items():
        for kind, (data, pages) in [*short.items()] * (4 * pdf_processes.pool().size + 1) + [case]:
            name = f"{len(files):05}{kind}.pdf"
            files[name] = data
            expected |= {f"in/{name}{suffix}": page for suffix, page in pages.items()}
    put("in", files)
    for item, (name, page) in zip(vispipe.read("in"), expected.items(), strict=True):
        assert item.name == name
        if isinstance(page, str):
            assert page in item.content.cause
        else:
            assert_pages([item.content], [page])


def test_reading_ahead_crosses_files_and_is_bounded(asked, monkeypatch):
    places = 4 * pdf_processes.pool().size
    put("in", {f"{n:04}.pdf": pdf(1) for n in range(places + 9)})
    items = vispipe.read("in")
    assert not asked
    next(items)
    eventually(is_quiet)
    assert places - 1 <= sum(page is not None for _, page in asked) <= places + 1
    del items
    gc.collect()
    asked.clear()
    monkeypatch.setattr(pdf_ahead, "MAX_AHEAD_PIXELS", 5_000_000)
    put(".", {"a.pdf": pdf([(720, 720, "", "")] * 9)})
    items = vispipe.read("a.pdf")
    next(items)
    eventually(is_quiet)
    assert sorted(page for _, page in asked[1:]) == [0, 1, 2]
    monkeypatch.setattr(pdf_ahead, "MAX_AHEAD_PIXELS", 1)
    assert len(list(items)) == 8


def test_a_bad_page_fails_alone():
    first, missing, huge, last = contents(pdf([PLAIN, None, (14400, 14000, "", ""), PLAIN]))
    assert_pages([first, last], rendered(pdf([PLAIN, PLAIN])))
    assert missing.cause == "the page is damaged, and cannot be loaded"
    assert huge.cause == "the page has 28,800 x 28,000 pixels at 144 dpi; the limit is 268,435,456"


def test_a_bad_file_has_its_cause():
    whole = pdf(2)
    for data, cause in [
        (pdf(2, b"secret"), "the PDF is encrypted, and needs a password"),
        (pdf(0), "the PDF has no pages"),
        (b"<html>Sign in</html>", "or is no PDF"),
        (b"", "or is no PDF"),
        (whole[: len(whole) // 2], "truncated or damaged"),
    ]:
        put(".", {"a.pdf": data})
        (item,) = vispipe.read("a.pdf")
        assert item.name == "a.pdf" and cause in item.content.cause
    assert "No such file" in next(vispipe.read("gone.pdf")).content.cause
    assert "null byte" in next(vispipe.read("a\0.pdf")).content.cause
    assert_pages(contents(pdf(2, b"")), rendered(whole))


def test_a_file_that_changes_is_not_mixed_up():
    put(".", {"a.pdf": pdf(4 * pdf_processes.pool().size + 5)})
    items = vispipe.read("a.pdf")
    next(items)
    put(".", {"a.pdf": pdf([PLAIN] * 99)})
    assert "has changed" in list(items)[-1].content.cause


def test_a_page_that_hangs_fails_alone(monkeypatch):
    data = pdf([PLAIN, ENDLESS, PLAIN])
    ask = pdf_processes._Worker.ask

    def late(worker, request):
        if request.page == 1 and request.room >= 4000 * 4000:
            worker.seconds = pdf_processes.MAX_SECONDS - 0.3
        return ask(worker, request)

    monkeypatch.setattr(pdf_processes._Worker, "ask", late)
    first, hung, last = contents(data)
    assert hung.cause == "the PDF renderer took more than 60 seconds for it"
    assert_pages([first, last], rendered(pdf([PLAIN, PLAIN])))


@on_linux
def test_a_page_that_crashes_fails_alone_and_one_crash_is_forgiven(monkeypatch):
    crashes, send = [1, 1, 3], pdf_processes._Worker._send

    def crashing(worker, message):
        if message.get("page") in crashes:
            crashes.remove(message["page"])
            worker.process.send_signal(signal.SIGSEGV)
            worker.process.wait()
        send(worker, message)

    monkeypatch.setattr(pdf_processes._Worker, "_send", crashing)
    pages, expected = contents(pdf(6)), rendered(pdf(6))
    assert "crashed the PDF renderer" in pages.pop(1).cause and not crashes
    assert_pages(pages, expected[:1] + expected[2:])


@on_linux
def test_a_page_that_needs_too_much_memory_fails_alone(monkeypatch):
    greedy = 40, 50, "0 0 m 1 1 l S " * 1_000_000, ""  # PDFium makes an object of each line
    pdf_processes.end_idle()
    monkeypatch.setattr(pdf_processes, "MAX_BYTES", 200 << 20)
    try:
        first, large, last = contents(pdf([PLAIN, greedy, PLAIN]))
    finally:
        pdf_processes.end_idle()
    assert "needs more than 200 MiB" in large.cause
    assert_pages([first, last], rendered(pdf([PLAIN, PLAIN])))


SCRIPT = """
import multiprocessing, os, time, vispipe
from vispipe.sources.documents import pdf_processes

print("main", flush=True)
count = lambda: print(sum(x.content.ndim == 3 for x in vispipe.read("a.pdf")), flush=True)
count()
child = multiprocessing.get_context("fork").Process(target=count, daemon=True)
child.start()
child.join()
count()
items = vispipe.read("endless.pdf")
next(items)
pool = pdf_processes.pool()
while not any(worker.seconds for worker in list(pool._busy)):
    time.sleep(0.05)
print(*(worker.process.pid for worker in [*pool._busy, *pool._idle]), flush=True)
os.kill(os.getpid(), 9)
"""


@on_linux
def test_it_needs_no_main_guard_works_in_a_daemon_and_ends_with_its_parent():
    put(".", {"a.pdf": pdf(3), "endless.pdf": pdf([PLAIN, ENDLESS]), "script.py": SCRIPT})
    command = [sys.executable, "script.py"]
    result = subprocess.run(command, env=child_environment(), capture_output=True, timeout=100)
    *said, workers = result.stdout.decode().splitlines()
    assert said == ["main", "3", "3", "3"], result.stderr

    def has_ended(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
        except OSError:
            return True

    assert workers
    eventually(lambda: all(map(has_ended, workers.split())))


def test_idle_workers_end(monkeypatch):
    contents(pdf(1))
    processes = [worker.process for worker in pdf_processes.pool()._idle]
    monkeypatch.setattr(pdf_processes, "_IDLE_SECONDS", 0)
    assert processes
    eventually(lambda: all(process.returncode is not None for process in processes))


@pytest.mark.parametrize("dpi", [0, -1, float("nan"), 1e9, "144", True, None])
def test_a_bad_resolution_fails_at_once(dpi):
    with pytest.raises(ConfigError, match="dpi must be a number from 1 to 10,000"):
        vispipe.read("a.pdf", dpi=dpi)

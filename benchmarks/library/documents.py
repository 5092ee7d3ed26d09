"""How the rendering of PDFs scales over the cores, beside loops of pypdfium2."""

import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import vispipe
from benchmarks.measure import Row, once, require
from vispipe.base.threads import cores
from vispipe.sources import entries
from vispipe.sources.documents import DPI, pdf_processes
from vispipe.sources.reading import Request

_PAGES_FOR_A_CORE = 300
_SAMPLE = 60  # the pages that are checked, and those of a loop. All pages are alike.
_TIFFS = 10_000


def documents(photos: Path) -> Iterator[Row]:
    """Linear scaling is the loop's speed times the cores. Both sides give each page as RGB."""
    count = _PAGES_FOR_A_CORE * cores()
    with tempfile.TemporaryDirectory() as temporary:
        for length in count, 3, 1:
            folder = Path(temporary, str(length))
            folder.mkdir()
            for number in range(count // length):
                (folder / f"{number:05}.pdf").write_bytes(_text_pdf(length, number))
            yield from _pdf_rows(f"{count // length:,} PDF(s) of {length:,} page(s)", folder)
        yield _tiff_row(photos, Path(temporary, "tiffs"))


def _pdf_rows(measure: str, folder: Path) -> Iterator[Row]:
    for image, item in zip(_loop(folder), vispipe.read(folder), strict=False):
        require(np.array_equal(item.content, image), item.name)
    pdf_processes.end_idle()  # so their start counts, and the check's time does not
    clocks = time.perf_counter, time.process_time, _workers_seconds
    # The loop runs on both sides of the reading, as the host drifts.
    before = _per_page(_loop(folder), clocks[:2])
    wall, parent, workers = (1e3 * seconds for seconds in _per_page(vispipe.read(folder), clocks))
    loop_wall, loop = 1e3 * np.mean([before, _per_page(_loop(folder), clocks[:2])], axis=0)
    yield Row(
        measure, "pages/s", 1e3 / wall, "the loop, times the cores", 1e3 / loop_wall * cores()
    )
    # Cores that share their hardware, or the memory's bandwidth, do not scale linearly.
    with multiprocessing.get_context("fork").Pool(cores()) as pool:
        seconds = min(once(lambda: pool.map(_drain, [folder] * cores(), 1)) for _ in range(2))
    yield Row(measure, "pages/s", 1e3 / wall, "a loop on each core", _SAMPLE * cores() / seconds)
    yield Row(f"{measure}: CPU time of a page", "ms", parent + workers, "the loop", loop)
    yield Row(f"{measure}: the parent's part", "ms", parent)
    # The rest is the copy of the pixels, which a thread for each worker makes without the GIL.
    (serial,) = _per_page(vispipe.read(folder, dpi=4), [time.process_time])
    yield Row(f"{measure}: the parent's part with tiny pages", "ms", 1e3 * serial)


def _per_page(pages: Iterable[Any], clocks: Iterable[Callable[[], float]]) -> list[float]:
    before = [clock() for clock in clocks]
    count = sum(1 for _ in pages)
    return [(clock() - start) / count for clock, start in zip(clocks, before, strict=True)]


def _workers_seconds() -> float:
    pdf_processes.end_idle()  # only those that have ended are counted
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _drain(folder: Path) -> None:
    for _ in _loop(folder):
        pass


def _loop(folder: Path) -> Iterator[Image.Image]:
    return itertools.islice(_pages(folder), _SAMPLE)


def _pages(folder: Path) -> Iterator[Image.Image]:
    import pypdfium2

    for file in sorted(folder.iterdir()):
        document = pypdfium2.PdfDocument(file)
        for page in document:
            yield page.render(scale=DPI / 72).to_pil()
            page.close()
        document.close()


def _tiff_row(photos: Path, folder: Path) -> Row:
    """Time small TIFFs of one page, with and without the look for further pages."""
    folder.mkdir()
    files = [folder / f"{number:05}.tif" for number in range(_TIFFS)]
    Image.open(min(photos.glob("*.jpg"))).resize((64, 64)).save(files[0])
    for file in files[1:]:
        os.link(files[0], file)
    with vispipe.Pipeline({"stages": []}, "cpu") as pipe:

        def microseconds(version: int) -> float:
            start = time.process_time()
            found = Request([str(folder)]).find("image", version=version)
            batches = pipe.map(entries.entries(found.files, found.selection))
            require(sum(len(batch.indices) for batch in batches) == _TIFFS, "TIFFs")
            return 1e6 * (time.process_time() - start) / _TIFFS

        ours, blind = np.min([(microseconds(2), microseconds(1)) for _ in range(2)], axis=0)
    return Row("CPU time of a 64x64 TIFF", "us", ours, "a search that knows no pages", blind)


def _text_pdf(pages: int, seed: int) -> bytes:
    """Return a PDF of Letter pages, each with 50 lines of words."""
    rng = np.random.default_rng(seed)
    letters = np.frombuffer(b"etaoinshrdlucmfwyp    ", np.uint8)
    kids = b" ".join(b"%d 0 R" % (4 + 2 * number) for number in range(pages))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Count %d/Kids[%b]/MediaBox[0 0 612 792]>>" % (pages, kids),
        b"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Times-Roman>> >> >>",
    ]
    for _ in range(pages):
        lines = (b"(%b)'" % line.tobytes() for line in rng.choice(letters, (50, 100)))
        text = b"BT /F 11 Tf 13 TL 72 730 Td %b ET" % b"\n".join(lines)
        content = len(objects) + 2
        objects.append(b"<</Type/Page/Parent 2 0 R/Resources 3 0 R/Contents %d 0 R>>" % content)
        objects.append(b"<</Length %d>>stream\n%b\nendstream" % (len(text), text))
    file = bytearray(b"%PDF-1.4\n")
    table = bytearray(b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1))
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    end = b"trailer<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n"
    return bytes(file + table + end % (len(objects) + 1, len(file)))

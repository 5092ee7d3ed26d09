"""Finds how much of an interrupted job's manifest can be kept, and which shards."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from vispipe.jobs.storage import layout
from vispipe.jobs.storage.folders import Folder
from vispipe.jobs.storage.formats import format_of
from vispipe.jobs.storage.layout import MANIFEST, Line

_READERS = 8
_log = logging.getLogger("vispipe")


def valid_lines(folder: Folder) -> int:
    """Count the lines to keep. They end with a whole shard, so that no input is stored twice."""
    sizes = folder.sizes()
    if MANIFEST not in sizes:
        return 0
    count = 0
    before_shard = 0  # the lines before those of the last shard
    last: Line | None = None
    with folder.open(MANIFEST) as file:
        for text, line in layout.decode_lines(file):
            if not text.endswith(b"\n"):
                break
            if line is None:
                fault = f"line {count + 1:,} is damaged"
                _log.warning(f"{folder.name}: {fault}, so the job goes on from there")
                break
            if line.shard:
                if last is None or line.shard != last.shard:
                    before_shard = count
                last = line
            count += 1
    if last is not None and sizes.get(last.shard or "") and _has_more_rows(folder, last):
        return before_shard  # the manifest ends in the middle of that shard's lines
    return count


def _has_more_rows(folder: Folder, line: Line) -> bool:
    """Return False for a damaged shard too, since that is among the `damaged_shards`."""
    name = line.shard or ""
    return format_of(name).has_rows_after(folder.read(name), line)


def damaged_shards(folder: Folder, checksums: Mapping[str, int | None]) -> set[str]:
    """Return the shards that are missing, cut short, or not what their checksums say."""
    sizes = folder.sizes()

    def is_whole(name: str) -> bool:
        if not sizes.get(name):
            return False
        crc = None if folder.guards_content else checksums[name]
        with folder.stream(name, reads_ahead=crc is not None) as file:
            return format_of(name).is_whole(file, sizes[name], crc)

    with ThreadPoolExecutor(_READERS, "vispipe-audit") as pool:
        are_whole = pool.map(is_whole, checksums)
        return {name for name, is_intact in zip(checksums, are_whole, strict=True) if not is_intact}

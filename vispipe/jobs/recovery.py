"""Finds how much of an interrupted job's manifest can be kept."""

import logging

from safetensors import SafetensorError

from vispipe.jobs import layout, shards
from vispipe.jobs.folders import Folder
from vispipe.jobs.layout import MANIFEST, Line

_log = logging.getLogger("vispipe")


def sound_lines(folder: Folder) -> int:
    """Count the lines to keep. They end with a whole shard, so that no input is stored twice."""
    sizes = folder.sizes()
    if MANIFEST not in sizes:
        return 0
    count = before_shard = 0
    last: Line | None = None
    with folder.open(MANIFEST) as file:
        for text, line in layout.decode_lines(file):
            if not text.endswith(b"\n"):
                break
            if line is None or (line.shard and not sizes.get(line.shard)):
                fault = f"{line.shard} is missing" if line else f"line {count + 1:,} is damaged"
                _log.warning(f"{folder.name}: {fault}, so the job goes on from there")
                break
            if line.shard:
                if last is None or line.shard != last.shard:
                    before_shard = count
                last = line
            count += 1
    return count if last is None or _ends_its_shard(folder, last) else before_shard


def _ends_its_shard(folder: Folder, line: Line) -> bool:
    try:
        return shards.ends_with(shards.decode(folder.read(line.shard or "")), line)
    except SafetensorError:
        return False

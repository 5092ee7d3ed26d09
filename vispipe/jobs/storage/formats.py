"""Checks a file that a manifest may name, by the module of its format."""

from typing import IO, Protocol

from vispipe.jobs.storage import layout, result_files, shards


class ShardFormat(Protocol):
    def is_vispipes(self, file: IO[bytes]) -> bool: ...
    def is_whole(self, file: IO[bytes], size: int, crc: int | None) -> bool: ...
    def has_rows_after(self, data: bytes, line: layout.Line) -> bool: ...


def format_of(name: str) -> ShardFormat:
    return result_files if layout.is_result(name) else shards

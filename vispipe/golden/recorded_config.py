"""Describes a config in a golden set, and says how a later one differs from it."""

import difflib
from collections.abc import Iterator
from dataclasses import asdict

from vispipe.base import dtypes
from vispipe.config.model import Config, Input, Output
from vispipe.golden import index
from vispipe.golden.index import KeyTexts, RecordedConfig
from vispipe.jobs.fingerprint import fingerprint
from vispipe.tools.explain import keys_of, value_text

INPUT = "[input]"
_LONGEST = 120


def describe(config: Config) -> RecordedConfig:
    stages = [{"op": call.stage.name, **keys_of(call)} for call in config.calls]
    tables = {INPUT: _chosen(config.input), "[output]": _chosen(config.output)}
    tables["[output]"]["dtype"] = dtypes.NAMES[dtypes.parse(config.output.dtype)]
    for name, (axes, _, value) in sorted(config.tensors.items()):
        assert value is not None
        tables[f"tensor {name!r}"] = {"axes": value_text(axes), "values": index.summarise(value)}
    return RecordedConfig(fingerprint(config), stages, tables)


def _chosen(table: Input | Output) -> KeyTexts:
    defaults = asdict(type(table)())
    return {
        key: value_text(value) for key, value in asdict(table).items() if value != defaults[key]
    }


def changes(old: RecordedConfig, new: RecordedConfig) -> list[str]:
    """Return a line for each stage or key that differs, and none if the two mean the same."""
    if old.fingerprint == new.fingerprint:
        return []
    lines = list(_stage_changes(old.stages, new.stages))
    for table in old.tables | new.tables:
        if table in old.tables and table in new.tables:
            lines += _key_changes(table, old.tables[table], new.tables[table])
        else:
            lines.append(f"{table} was {'added' if table in new.tables else 'removed'}")
    return lines or ["its fingerprint is not the recorded one"]


def _stage_changes(old: list[KeyTexts], new: list[KeyTexts]) -> Iterator[str]:
    before = [keys.get("op") for keys in old]
    after = [keys.get("op") for keys in new]
    for tag, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(
        None, before, after
    ).get_opcodes():
        if tag == "equal":
            for was, now in zip(range(old_start, old_end), range(new_start, new_end), strict=True):
                yield from _key_changes(f"stage {now + 1} ({after[now]})", old[was], new[now])
        else:
            yield from (
                f"stage {n + 1} ({before[n]}) was removed" for n in range(old_start, old_end)
            )
            yield from (f"stage {n + 1} ({after[n]}) was added" for n in range(new_start, new_end))


def _key_changes(location: str, old: KeyTexts, new: KeyTexts) -> Iterator[str]:
    for key in old | new:
        if old.get(key) != new.get(key):
            was = _short(old.get(key, "the default"))
            now = _short(new.get(key, "the default"))
            yield f"{location}: key {key!r} was {was}, and is now {now}"


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."

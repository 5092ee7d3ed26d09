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
    return {key: value_text(own) for key, own in asdict(table).items() if own != defaults[key]}


def changes(old: RecordedConfig, new: RecordedConfig) -> list[str]:
    """Return a line for each stage or key that differs, and none if the two mean the same."""
    if old.fingerprint == new.fingerprint:
        return []
    found = list(_stage_changes(old.stages, new.stages))
    for place in old.tables | new.tables:
        if place in old.tables and place in new.tables:
            found += _key_changes(place, old.tables[place], new.tables[place])
        else:
            found.append(f"{place} was {'added' if place in new.tables else 'removed'}")
    return found or ["its fingerprint is not the recorded one"]


def _stage_changes(old: list[KeyTexts], new: list[KeyTexts]) -> Iterator[str]:
    before, after = ([keys.get("op") for keys in stages] for stages in (old, new))
    for tag, a, a_end, b, b_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if tag == "equal":
            for was, now in zip(range(a, a_end), range(b, b_end), strict=True):
                yield from _key_changes(f"stage {now + 1} ({after[now]})", old[was], new[now])
        else:
            yield from (f"stage {n + 1} ({before[n]}) was removed" for n in range(a, a_end))
            yield from (f"stage {n + 1} ({after[n]}) was added" for n in range(b, b_end))


def _key_changes(place: str, old: KeyTexts, new: KeyTexts) -> Iterator[str]:
    for key in old | new:
        if old.get(key) != new.get(key):
            was, now = (_short(keys.get(key, "the default")) for keys in (old, new))
            yield f"{place}: key {key!r} was {was}, and is now {now}"


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."

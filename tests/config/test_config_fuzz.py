"""Mutated configs either load or raise ConfigError.

VISPIPE_FUZZ_BATCHES sets the length of the run.
"""

import copy
import datetime
import math
import os
import random
import re
import tomllib

import numpy as np
import pytest
from support import noise
from support.processor_cases import config_of, small

import vispipe
from vispipe.base import resources
from vispipe.config.extras import EXTRAS
from vispipe.importers.huggingface.processors import PROCESSORS
from vispipe.stages import STAGES, grids
from vispipe.stages.geometry import RULES

SEEDS = range(int(os.environ.get("VISPIPE_FUZZ_BATCHES", 4)))
BATCH = 250
# With whole paths, since the mutants lie in another folder than the presets' tensors.
TEXTS = [
    path.read_text().replace('file = "', f'file = "{path.parent.as_posix()}/')
    for path in resources.presets().values()
]
KEYS = sorted({key for stage in STAGES.values() for key in stage.keys})
KEYS += ["op", "from", "save", "axes", "values", "file", "key", "dtype", "kind", "extra", "name"]
WORDS = [*STAGES, *RULES, "x", "batch", "row", "column", "channel", "feature", "tensor", "bool"]
WORDS += ["u8", "f64", "center", "pixel_mask", "low", "", "\0", "\udcff", "é" * 4000, "a" * 5000]
NUMBERS = [0, 1, 2, 3, -1, 14, 1024, 1 << 24, 1 << 31, 2**63 - 1, 2**63, 2**64, -(2**63), 10**308]
NUMBERS += [0.5, -0.0, 5e-324, 1e39, 1e308, math.inf, -math.inf, math.nan, True, 10**400, 10**5000]
LOOP = []
LOOP.append(LOOP)
ODD = [None, b"row", 1j, object(), {1, 2}, datetime.date.min, LOOP, range(3), range(10**30), {}]
ODD += [np.float32(2), np.complex64(1j), np.ones(3), np.ones((3, 0)), np.ones([1] * 40)]
ODD += [
    np.array(["a"]),
    np.array([None, 1]),
    np.broadcast_to(0, [1 << 20] * 2),
    np.zeros(3, "i1,f4"),
]
ODD += [[np.ones((2, 2)), np.ones((2, 3))], np.datetime64(0, "s"), np.ma.masked_equal([1, 2, 3], 2)]
PIECES = [
    *"[]{}=,.\"'#\\\n\r\0\xa0-",
    "[" * 2000,
    "{a=" * 2000,
    "a." * 2000,
    "9" * 5000,
    "nan",
    "inf",
]
PIECES += ["0x" + "f" * 5000, "1e999", "1979-05-27", "[[stages]]\n", '"""', "\\ud800", "16777216"]


def any_value(rng, depth=0):
    kind = rng.randrange(6 if depth < 2 else 4)
    if kind < 4:
        return rng.choice([NUMBERS, NUMBERS, WORDS, ODD][kind])
    items = [any_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if kind == 4 else {rng.choice([*KEYS, "gt", "of", 7]): item for item in items}


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def mutated_table(rng, tables):
    table = copy.deepcopy(rng.choice(tables))
    stages, targets = table["stages"], list(containers(table))
    for _ in range(rng.choice([1, 1, 2, 3])):
        target, kind = rng.choice(targets), rng.randrange(6)
        places = list(target) if isinstance(target, dict) else range(len(target))
        if kind == 0:
            stages.insert(rng.randint(0, len(stages)), rng.choice(rng.choice(tables)["stages"]))
        elif kind == 1:
            stage = rng.choice(list(STAGES.values()))
            keys = {key: any_value(rng) for key in stage.keys if rng.random() < 0.4}
            stages.append({"op": stage.name, **keys})
        elif kind == 2 and isinstance(target, dict):
            target[rng.choice([*KEYS, None, (1,)])] = any_value(rng)
        elif kind == 3 and places:
            del target[rng.choice(places)]
        elif places:
            target[rng.choice(places)] = any_value(rng)
    return table


def mutated_text(rng):
    tokens = re.findall(r"\w+|\W", re.sub("#.*", "", rng.choice(TEXTS)))
    for _ in range(rng.choice([1, 1, 2, 4])):
        numbers = [n for n, token in enumerate(tokens) if token.isdigit()]
        at = rng.choice(numbers if numbers and rng.random() < 0.5 else range(len(tokens)))
        pool = rng.choice([PIECES, tokens, KEYS + WORDS, NUMBERS[:-1]])
        tokens[at : at + rng.choice([0, 1, 1, 1, 3])] = [str(rng.choice(pool))]
    return "".join(tokens).encode(errors="surrogateescape")


def loads(config):
    try:
        vispipe.Pipeline(config, "cpu").close()
    except vispipe.ConfigError as error:
        assert len(str(error)) <= 1200
        return False
    return True


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_tables(seed):
    rng, tables = random.Random(seed), list(map(tomllib.loads, TEXTS))
    assert 0 < sum(loads(mutated_table(rng, tables)) for _ in range(BATCH)) < BATCH


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_imports_load_and_run_or_are_refused(seed, tmp_path):
    rng, ran = random.Random(seed), 0
    tables = [config_of(tmp_path, name, small(name)) for name in PROCESSORS]
    tables = [table for table in tables if "output" in table or "to_float" in str(table)]
    images = [noise(np.random.default_rng(0), *size) for size in [(90, 41), (1, 70), (9, 9)]]
    for _ in range(BATCH):
        table = copy.deepcopy(rng.choice(tables))
        target = rng.choice(
            [container for container in containers(table) if isinstance(container, dict)]
        )
        key, words = rng.choice(list(target)), [*RULES, *grids.RULES, *EXTRAS]
        if not isinstance(target[key], list | dict):
            target[key] = rng.choice(words if isinstance(target[key], str) else NUMBERS[:7])
        if rng.random() < 0.4:
            table = mutated_table(rng, [table, rng.choice(tables)])
        if loads(table := table | {"input": {"max_pixels": 1 << 18}}):
            with vispipe.Pipeline(table, "cpu") as pipe:
                ran += any(batch.indices for batch in pipe.map(images, on_error="skip"))
    assert 0 < ran < BATCH


@pytest.mark.parametrize("seed", SEEDS)
def test_mutated_text(seed, tmp_path):
    rng, path, loaded = random.Random(seed), tmp_path / "mutant.toml", 0
    for _ in range(BATCH):
        path.write_bytes(mutated_text(rng))
        loaded += loads(path)
    assert 0 < loaded < BATCH

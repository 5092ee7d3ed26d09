"""Programs and configs that were written for a release still work, with that release's results."""

import json
from pathlib import Path

import pytest
from record import interface, outcome

import vispipe

RELEASES = {
    path.stem: [json.loads(line) for line in path.read_text().splitlines()]
    for path in sorted(Path(__file__).parent.glob("*.jsonl"))
}
CASES = [
    pytest.param(case, id=f"{version}-line-{line}")
    for version, (_, *cases) in RELEASES.items()
    for line, case in enumerate(cases, 2)
]


@pytest.mark.parametrize("version", RELEASES)
def test_every_name_argument_flag_and_key_remains(version):
    assert set(RELEASES[version][0]) - set(interface()) == set()


@pytest.mark.parametrize("case", CASES)
def test_a_config_gives_what_it_gave(case):
    with vispipe.Pipeline(case["config"], "cpu") as pipe:
        assert outcome(pipe, case) == case["outcome"]

"""The JSON Schema accepts what the reader accepts, and flags mistakes of form."""

import json
import re
import tomllib
from typing import Literal

import jsonschema
import pytest
from support import ROOT

import vispipe
from vispipe.base import dtypes, resources
from vispipe.config import json_schema
from vispipe.config import reader as configs
from vispipe.stages import STAGES, Stage, StageKind, registry

SCHEMA = json_schema.build()
is_valid = jsonschema.Draft7Validator(SCHEMA).is_valid


def stages(*entries, **rest):
    return {"stages": list(entries), **rest}


def test_the_published_schema_is_current_and_well_formed(cli):
    code, printed, _ = cli("schema")
    published = json.loads((ROOT / "docs" / "config.schema.json").read_text())
    assert (code, json.loads(printed)) == (0, published), "vispipe schema > docs/config.schema.json"
    jsonschema.Draft7Validator.check_schema(published)


def test_the_presets_and_the_manuals_configs_are_valid():
    texts = [path.read_text() for path in resources.presets().values()]
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        texts += re.findall(r"^```toml\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    assert len(texts) > len(resources.presets())
    for text in texts:
        assert is_valid(tomllib.loads(text)), text


def test_every_spelling_that_the_reader_takes_is_valid():
    for word, stage in registry.SPELLINGS.items():
        op = jsonschema.Draft7Validator(
            SCHEMA["definitions"][f"stage.{stage.name}"]["properties"]["op"]
        )
        for spelling in (word, word.upper(), stage.name.title().replace("_", "-")):
            assert registry.find(spelling) is stage
            assert op.is_valid(spelling), spelling
        assert not op.is_valid(word + "s")
    for word in [*dtypes.TYPES, *dtypes.SYNONYMS]:
        assert is_valid(stages(output={"dtype": word.title()})), word
    config = stages(
        {"op": "Resize", "size": [3, 4], "filter": "Nearest_Exact", "match": "TorchVision"},
        {"op": "where", "mask": {"of": "x", "ge": 0.5}, "else": [1, 2, 3], "save": "a"},
        {"op": "CAST", "to": "BFloat16", "from": "a"},
        {"op": "LeakyRelu", "alpha": 1},
        input={"kind": "Image", "alpha": "Drop"},
        output={"layout": "HWC"},
    )
    vispipe.Pipeline(config, "cpu")
    assert is_valid(config)
    assert is_valid(stages(input={"alpha": [255, 0, 9]}))


@pytest.mark.parametrize(
    "config",
    [
        {},
        stages(version=2),
        stages(ouput={}),
        stages(*[{"op": "relu"}] * 129),
        stages("relu"),
        stages({"op": "gleu"}),
        stages({"op": "relu", "alpha": 1}),
        stages({"op": "normalize", "mean": 0.5}),
        stages({"op": "resize", "size": 0}),
        stages({"op": "resize", "size": [3, 3, 3]}),
        stages({"op": "resize", "size": "224"}),
        stages({"op": "resize", "size": 3, "filter": "cubic"}),
        stages({"op": "resize", "size": 3, "rule": "squash"}),
        stages({"op": "cast", "to": "float23"}),
        stages({"op": "select", "mask": {"gte": 1}}),
        stages(input={"alpha": "white"}),
        stages(input={"alpha": [0, 0, 256]}),
        stages(input={"max_pixels": 0}),
        stages(output={"dtype": "b-f16"}),
        stages(output={"extra": {"a": "size"}}),
        stages(tensors={"t": {"values": [1]}}),
        stages(tensors={"t": {"axes": ["row"], "file": 3}}),
    ],
)
def test_what_the_reader_refuses_for_its_form_is_invalid(config):
    with pytest.raises(vispipe.ConfigError):
        vispipe.Pipeline(config, "cpu")
    assert not is_valid(config)


def test_a_new_stage_needs_no_further_edit(monkeypatch):
    def blur(x, *, radius: float, edge: Literal["wrap", "zero"] = "zero"):
        """Softens. `radius` is in pixels. With `edge = "wrap"`, it wraps."""

    monkeypatch.setitem(STAGES, "blur", Stage("blur", StageKind.POINTWISE, blur))
    schema = json_schema.build()
    jsonschema.validate(stages({"op": "blur", "radius": 2}), schema)
    definition = schema["definitions"]["stage.blur"]
    assert definition["required"] == ["op", "radius"]
    assert definition["properties"]["radius"] == {
        "type": "number",
        "description": "`radius` is in pixels.",
    }
    edge = definition["properties"]["edge"]
    assert (edge["default"], edge["anyOf"][0]) == ("zero", {"enum": ["wrap", "zero"]})


def test_every_key_outside_the_stages_is_described():
    top = SCHEMA["properties"]
    tensor = top["tensors"]["additionalProperties"]
    for table in (SCHEMA, top["input"], top["output"], tensor):
        assert all(key["description"] for key in table["properties"].values())
    assert top["input"]["properties"]["max_pixels"]["default"] == configs.Input.max_pixels

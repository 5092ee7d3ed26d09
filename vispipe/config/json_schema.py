"""A JSON Schema for configs, from the signatures and docstrings that define them."""

import inspect
import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from vispipe.base import dtypes
from vispipe.base.schema import choices, parameters, squash
from vispipe.config import extras, reader
from vispipe.config.model import ALPHAS, ORIENTATIONS, Input, Output
from vispipe.expr.graph import CHANNEL, COLUMN, FEATURE, ROW
from vispipe.stages import STAGES, Stage, registry, values
from vispipe.stages.geometry import RULES

Schema = dict[str, Any]
_TEXT: Schema = {"type": "string"}
_TYPE: Schema = {"$ref": "#/definitions/type"}
_IN_EVERY_STAGE = {
    "from": "A saved value to start from, in place of the previous stage's result.",
    "save": "A name under which later stages can use this one's result.",
}


def text() -> str:
    return json.dumps(build(), indent=1) + "\n"


def build() -> Schema:
    """Return the schema in draft 7. It has alternatives, not conditions: editors complete those."""
    orientation = {"anyOf": [{"type": "boolean"}, _words(ORIENTATIONS)]}
    policy = _table(Input, orientation=orientation, alpha=_alpha())
    stage = {"anyOf": [{"$ref": f"#/definitions/stage.{name}"} for name in STAGES]}
    stages = {"type": "array", "items": stage, "maxItems": reader.MAX_STAGES}
    kind = {"enum": list(extras.EXTRAS | extras.CLIP_EXTRAS)}
    extra = _table(extras.table, kind=kind, dtype=_TYPE, stages={"$ref": "#/properties/stages"})
    del extra["required"], extra["additionalProperties"]  # these depend on the kind
    kinds = {"type": "object", "additionalProperties": {"anyOf": [kind, extra]}}
    tensor = _table(reader._tensor, dtype=_TYPE, file=_TEXT)
    root = _table(
        reader._config,
        version={"enum": [reader.VERSION]},
        stages=stages,
        input=policy,
        tensors={
            "type": "object",
            "additionalProperties": tensor,
            "maxProperties": reader.MAX_TENSORS,
        },
        output=_table(Output, dtype=_TYPE, extra=kinds),
    )
    definitions = {"type": _words(dtypes.TYPES, dtypes.SYNONYMS, separators="")}
    definitions |= {f"stage.{name}": _stage(stage_type) for name, stage_type in STAGES.items()}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **root,
        "definitions": definitions,
    }


def _stage(stage: Stage) -> Schema:
    schema = _table(stage.function, **_checked_by_the_stage(stage.name))
    if "axis" in stage.keys:
        schema["properties"]["axis"]["examples"] = [CHANNEL, ROW, COLUMN, FEATURE]
    synonyms = [word for word, named in registry.SPELLINGS.items() if named is stage]
    op = _words([stage.name], synonyms)
    op["anyOf"][0]["description"] = stage.doc  # shown beside the word, as it is completed
    common = {key: _TEXT | {"description": doc} for key, doc in _IN_EVERY_STAGE.items()}
    schema["properties"] = {"op": op, **schema["properties"], **common}
    return schema | {"required": ["op", *schema.get("required", [])]}


def _checked_by_the_stage(name: str) -> dict[str, Schema]:
    """Return the schemas of the keys whose signature says less than the stage asks of them."""
    operand = _annotated(registry.Operand)
    tests = dict.fromkeys(values.COMPARISONS, operand) | {"of": _TEXT}
    comparison = {"type": "object", "properties": tests, "additionalProperties": False}
    known: dict[str, dict[str, Schema]] = {
        "cast": {"to": _TYPE},
        "resize": {"rule": {"enum": list(RULES)}},
        "select": {"mask": {"anyOf": [operand, comparison]}},
    }
    return known.get(name, {})


def _alpha() -> Schema:
    forms = _annotated(parameters(Input)["alpha"].annotation)["anyOf"]
    return {"anyOf": [_words(ALPHAS), *(f for f in forms if f != _TEXT)]}


def _table(function: Callable[..., Any], **exact: Schema) -> Schema:
    """Return the schema of a table that `bind` checks against a function. `exact` replaces keys."""
    doc = inspect.getdoc(function) or ""
    known = parameters(function)
    properties = {}
    for key, parameter in known.items():
        key_schema = exact.get(key) or _annotated(parameter.annotation)
        # A reference hides its neighbours.
        key_schema = {"allOf": [key_schema]} if "$ref" in key_schema else dict(key_schema)
        if about := _sentences_on(key, doc):
            key_schema["description"] = about
        default = parameter.default
        is_finite_float = isinstance(default, float) and math.isfinite(default)
        if isinstance(default, int | str) or is_finite_float:
            key_schema["default"] = default
        properties[key] = key_schema
    schema = {"description": doc, "type": "object", "properties": properties}
    required = [key for key, parameter in known.items() if parameter.default is parameter.empty]
    if required:
        schema["required"] = required
    return schema | {"additionalProperties": False}


def _sentences_on(key: str, doc: str) -> str:
    """Return the sentences of a docstring that have a key between backticks."""
    sentences = re.split(r"(?<=\.) (?=[A-Z`])", " ".join(doc.split()))
    mention = re.compile(rf"`(?:[^` ][^`]*\W)?{key}\b[^`]*`")
    return " ".join(filter(mention.search, sentences))


def _annotated(annotation: Any) -> Schema:
    words = choices(annotation)
    return _words(words) if words else _for_toml(msgspec.json.schema(annotation))


def _for_toml(schema: Schema) -> Schema:
    """Return a schema without null, which TOML lacks, and with tuples as draft 7 writes them."""
    if "anyOf" in schema:
        forms = [_for_toml(form) for form in schema["anyOf"] if form != {"type": "null"}]
        if len(forms) > 1 and all(list(form) == ["type"] for form in forms):
            return {"type": sorted(form["type"] for form in forms)}
        return forms[0] if len(forms) == 1 else {"anyOf": forms}
    if "prefixItems" in schema:
        schema["items"] = schema.pop("prefixItems")
    return schema


def _words(
    usual: Iterable[str], synonyms: Iterable[str] = (), separators: str = "[-_ ]*"
) -> Schema:
    """Return a schema that offers the usual words, and accepts synonyms and any letter case."""

    def spelling(word: str) -> str:
        letters = squash(word) if separators else word
        return separators.join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in letters)

    forms = "|".join(dict.fromkeys(map(spelling, [*usual, *synonyms])))
    pattern = f"^{separators}({forms}){separators}$"
    return {"anyOf": [{"enum": list(usual)}, _TEXT | {"pattern": pattern}]}

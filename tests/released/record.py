"""Records what a release promises: its interface, and its results for random configs.

Run it once, with that release installed: `python record.py > VERSION.jsonl`. A record is never
made again. The first line is the interface, and each other line is a case with its outcome.
An argument gives the number of cases, which is 0 while `random_configs` has nothing new.
"""

import contextlib
import enum
import hashlib
import inspect
import io
import itertools
import json
import random
import sys
import typing

import numpy as np
import pytest
import typer
from random_configs import random_case

import vispipe
from vispipe.cli.app import app
from vispipe.jobs.fingerprint import fingerprint

CASES = 300
INTERNAL = ("InputError.named", "Planes is a Bundle")  # these are visible, but in no page


def python_interface():
    """Yield each public name, and each way in which an argument may be passed or left out."""
    for name in vispipe.__all__:
        value = getattr(vispipe, name)
        members = {name: value}
        if inspect.isclass(value):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__)
            members = {f"{name}.{key}": getattr(value, key) for key in vars(value)}
        for path, member in members.items():
            # Users make no Batch themselves.
            if "._" not in path or path in ("Pipeline.__init__", "Pipeline.__call__"):
                yield path
                if inspect.isfunction(member) or inspect.ismethod(member):
                    yield from (f"{path}: {fact}" for fact in _arguments(member))


def _arguments(function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield "takes any keyword"
            continue
        yield f"takes {parameter.name}="
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"argument {place} is {parameter.name}"
        if parameter.default is not parameter.empty:
            yield f"{parameter.name} is optional"


def command_line(command=None, path="vispipe"):
    """Yield each command, with its flags, their choices and the order of its arguments."""
    command = command or typer.main.get_command(app)
    yield path
    arguments = [
        parameter for parameter in command.params if parameter.param_type_name == "argument"
    ]
    types = typing.get_type_hints(command.callback) if command.callback else {}
    for parameter in command.params:
        choices = (
            types[parameter.name] if isinstance(types.get(parameter.name), enum.EnumType) else ()
        )
        names = (
            [f"argument {arguments.index(parameter)}"] if parameter in arguments else parameter.opts
        )
        for name in [*names, *parameter.secondary_opts]:
            yield f"{path} {name}{'' if getattr(parameter, 'is_flag', False) else ' VALUE'}"
            yield from (f"{path} {name} {choice}" for choice in choices)
            if not parameter.required:
                yield f"{path} {name} is optional"
    for name, child in getattr(command, "commands", {}).items():
        yield from command_line(child, f"{path} {name}")


def config_keys():
    """Yield the words that `vispipe schema` allows, each after the keys or the stage above it."""
    with contextlib.redirect_stdout(io.StringIO()) as text:
        app(["schema"], standalone_mode=False)
    schema = json.loads(text.getvalue())
    for path, node in {"config": schema, **schema["definitions"]}.items():
        yield from _words(node, path)


def _words(node, path):
    yield from (f"{path} = {word}" for word in node.get("enum", ()))
    for key, child in node.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from _words(child, f"{path}.{key}")
    for child in [*node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")]:
        if isinstance(child, dict):
            yield from _words(child, path)


def interface():
    facts = {*python_interface(), *command_line(), *config_keys()}
    return sorted(fact for fact in facts if not fact.startswith(INTERNAL))


def image(height, width):
    """Return noise that no library's release can change."""
    data = hashlib.shake_128(b"%d %d" % (height, width)).digest(height * width * 3)
    return np.frombuffer(data, np.uint8).reshape(height, width, 3)


def clip(height, width, form, count):
    """Return so many frames of noise, at ten a second, in one of the forms that a clip may have."""
    if form in ("stack", "list"):
        stack = image(count * height, width).reshape(count, height, width, 3)
        return {"frames": stack if form == "stack" else list(stack), "fps": 10}
    i420 = image(count * height, 2 * width).reshape(count, 3 * height, 2 * width)
    if form == "planes":
        return {"frames": [vispipe.Planes(frame, "i420") for frame in i420], "fps": 10}
    av, file = pytest.importorskip("av"), io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        stream = container.add_stream("libx264", 10, {"qp": "0"})  # this is lossless
        stream.height, stream.width = 2 * height, 2 * width
        for frame in i420:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "yuv420p")))
        container.mux(stream.encode())
    return file.getvalue()


def outcome(pipe, case):
    """Return what a program can see of a case's call."""
    if "clips" in case:
        inputs = [
            clip(*size, *clip_settings)
            for size, clip_settings in zip(case["sizes"], case["clips"], strict=True)
        ]
    else:
        inputs = [image(*size) for size in case["sizes"]]
    batch = pipe(inputs, on_error="skip", **case.get("call", {}))
    digests = {"indices": list(batch.indices), "fingerprint": fingerprint(pipe._plan.config)[:12]}
    if batch.indices:
        for name, array in batch.numpy().items():
            rows = [list(map(int, pair)) for pair in batch.splits[name]]
            digests[name] = [array.dtype.name, list(array.shape), rows, _digest(array)]
        # An offset's last digits depend on the order of its sums, and adding zero clears -0.
        digests["places"] = _digest(np.round(_places(batch, case), 9) + 0.0)
    if batch.clips:
        digests["clips"] = [[c.indices.tolist(), c.fps, c.total_frames] for c in batch.clips]
    return digests


def _places(batch, case):
    if "call" not in case:
        return [batch.scales, batch.offsets]
    (entries,) = case["call"].values()
    count = sum(len(entries[index]) for index in batch.indices)
    return np.round(batch.to_source(np.tile([[0, 0], [5, 3]], (count, 1, 1))), 6)


def _digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:12]


def cases(rng):
    """Yield random cases that the release takes, with their outcomes."""
    while True:
        case = random_case(rng)
        with (
            contextlib.suppress(vispipe.ConfigError),
            vispipe.Pipeline(case["config"], "cpu") as pipe,
        ):
            if not _loses_a_box(pipe, case):
                yield case | {"outcome": outcome(pipe, case)}


def _loses_a_box(pipe, case):
    """Return whether the stages refuse a box, for which release 0.2.0 fails its whole image."""
    if "call" not in case:
        return False
    batch = pipe([image(*size) for size in case["sizes"]], on_error="skip", **case["call"])
    return any(error.cause.startswith(("box", "transform")) for error in batch.errors.values())


if __name__ == "__main__":
    print(json.dumps(interface()))
    count = int(sys.argv[1]) if sys.argv[1:] else CASES
    for case in itertools.islice(cases(random.Random(0)), count):
        print(json.dumps(case, separators=(",", ":")))

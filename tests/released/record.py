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
from PIL import ExifTags, Image
from random_configs import random_case

import vispipe
from vispipe.base.resources import presets
from vispipe.cli.app import app
from vispipe.jobs.fingerprint import fingerprint
from vispipe.models.tasks.table import TASKS

CASES = 350
INTERNAL = ("InputError.named", "Planes is a Bundle")  # these are visible, but in no page
CALLED = ("Pipeline.__init__", "Pipeline.__call__", "Planes.__init__")  # users make no Batch


def python_interface():
    """Yield each public name, and each way in which an argument may be passed or left out."""
    for name in vispipe.__all__:
        value = getattr(vispipe, name)
        members = {name: value}
        if inspect.isclass(value):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__)
            members = {f"{name}.{key}": getattr(value, key) for key in vars(value)}
        for path, member in members.items():
            if "._" not in path or path in CALLED:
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
    facts |= {f"preset {name}" for name in presets()} | {f"task {name}" for name in TASKS}
    return sorted(fact for fact in facts if not fact.startswith(INTERNAL))


def image(height, width):
    """Return noise that no library's release can change."""
    data = hashlib.shake_128(b"%d %d" % (height, width)).digest(height * width * 3)
    return np.frombuffer(data, np.uint8).reshape(height, width, 3)


def samples(height, width, layout, form, dtype, bands, orientation=1):
    """Return noise of any type and number of bands, as an array, a file's bytes or a PIL image."""
    count = height * width * bands
    words = image(count, 1)[:, 0, :2].copy().view("<u2").reshape(height, width, bands)
    array = (words.astype("f4") - 9000) / 8 if dtype == "f4" else words.astype(dtype)
    file = io.BytesIO()
    if form in ("png", "pil"):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(array[..., 0] if bands == 1 else array).save(file, "PNG", exif=exif)
        return Image.open(file) if form == "pil" else file.getvalue()
    if layout == "chw":
        array = array.transpose(2, 0, 1)
    if form == "array":
        return array
    np.save(file, array)
    return file.getvalue()


def planes(height, width, layout, **keys):
    """Return a YUV frame of noise, with twice these sides."""
    rows, columns = (2, 4) if layout in ("yuyv", "uyvy") else (3, 2)
    return vispipe.Planes(image(rows * height, columns * width)[..., 0].copy(), layout, **keys)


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


def _inputs(case):
    sizes = case["sizes"]
    if "clips" in case:
        return [clip(*size, *settings) for size, settings in zip(sizes, case["clips"], strict=True)]
    if "planes" in case:
        return [planes(*size, **case["planes"]) for size in sizes]
    if "images" in case:
        layout = case["config"]["input"].get("layout")
        return [samples(*size, layout, **case["images"]) for size in sizes]
    return [image(*size) for size in sizes]


def outcome(pipe, case):
    """Return what a program can see of a case's call."""
    masks = [image(*size)[..., 0] for size in case["sizes"]] if "masks" in case else None
    batch = pipe(_inputs(case), on_error="skip", masks=masks, **case.get("call", {}))
    digests = {"indices": list(batch.indices), "fingerprint": fingerprint(pipe._plan.config)[:12]}
    if batch.indices:
        for name, array in batch.numpy().items():
            rows = [list(map(int, pair)) for pair in batch.splits[name]]
            digests[name] = [array.dtype.name, list(array.shape), rows, _digest(array)]
        # An offset's last digits depend on the order of its sums, and adding zero clears -0.
        digests["places"] = _digest(np.round(_places(batch, case), 9) + 0.0)
        digests |= {name: ALSO[name](batch) for name in case.get("also", ())}
    if batch.clips:
        digests["clips"] = [[c.indices.tolist(), c.fps, c.total_frames] for c in batch.clips]
    return digests


def _picture_count(batch):
    """Return the number of pictures, for a config that neither stacks them nor makes patches."""
    return len(next(iter(batch.values())))


def _boxes_back(batch):
    boxes = np.tile([[1, 2, 6, 5], [-3, 0.5, 20, 99]], (_picture_count(batch), 1, 1))
    parts = batch.boxes_to_source(boxes.astype("f4"))
    return [list(map(len, parts)), _digest(np.round(np.concatenate(parts), 3) + 0.0)]


def _maps_back(batch):
    labels = image(_picture_count(batch) * 5, 7).reshape(-1, 3, 5, 7)
    maps = [*batch.maps_to_source(labels[:, 0]), *batch.maps_to_source(labels.astype("f4"), -1)]
    values = np.concatenate([one.ravel() for one in maps])
    return [[[one.dtype.name, *one.shape] for one in maps], _digest(values)]


# What a case may ask to have in its outcome, which the first releases did not have.
ALSO = {
    "box_indices": lambda batch: [batch.box_indices, [list(e) for e in batch.box_errors.values()]],
    "times": lambda batch: [np.round(clip.times, 6).tolist() for clip in batch.clips],
    "boxes_to_source": _boxes_back,
    "maps_to_source": _maps_back,
}


def _places(batch, case):
    if "call" not in case:
        return [batch.scales, batch.offsets]
    count = sum(map(len, batch.box_indices))
    return np.round(batch.to_source(np.tile([[0, 0], [5, 3]], (count, 1, 1))), 6)


def _digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:12]


def cases(rng):
    """Yield random cases that the release takes and that give an output, with their outcomes."""
    while True:
        case = random_case(rng)
        with contextlib.suppress(vispipe.Error), vispipe.Pipeline(case["config"], "cpu") as pipe:
            if "places" in (seen := outcome(pipe, case)):
                yield case | {"outcome": seen}


if __name__ == "__main__":
    print(json.dumps(interface()))
    count = int(sys.argv[1]) if sys.argv[1:] else CASES
    for case in itertools.islice(cases(random.Random(0)), count):
        print(json.dumps(case, separators=(",", ":")))

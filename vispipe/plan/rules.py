"""Chooses a config's collation, and refuses the stages and outputs that cannot go with it."""

from dataclasses import replace

from vispipe.base.errors import ConfigError
from vispipe.base.schema import located
from vispipe.config import extras, reader
from vispipe.config.model import Config, Output, StageCall
from vispipe.plan.collation import Collation
from vispipe.plan.geometry import Geometry
from vispipe.plan.mixed import Padded, Patched, Tiled
from vispipe.stages import StageKind, layout, tiles
from vispipe.stages.warps import warp

# The stages that let images of different sizes share a batch. One of each table may be used.
_CUTS: dict[object, type[Collation]] = dict.fromkeys(
    (tiles.tiles, tiles.strips, tiles.quarters), Tiled
)
_COLLATIONS: dict[object, type[Collation]] = {layout.pad: Padded, layout.patches: Patched}
MAX_BRANCHES = 8


def branches_of(config: Config) -> dict[str, Config]:
    """Return a config for each extra output that has stages of its own."""
    found: dict[str, Config] = {}
    for name, spec in config.output.extra.items():
        if isinstance(spec, dict) and "stages" in spec:
            with located(f"[output]: extra {name!r}"):
                if len(found) == MAX_BRANCHES:
                    raise ConfigError(f"at most {MAX_BRANCHES} extra outputs may have stages")
                calls = reader.stage_calls(spec["stages"])
                for call in calls:
                    stage = call.stage
                    if stage.kind is StageKind.AXES or stage.function in (*_COLLATIONS, warp):
                        raise ConfigError(f"{call.place}: only the main output can have it")
            output = Output(name=name, dtype=config.output.dtype)
            found[name] = replace(config, name=f"extra {name!r}", calls=calls, output=output)
    return found


def runnable(calls: list[StageCall], collation: Collation) -> list[StageCall]:
    """Return a config's first stages, with a `pad` if only a later one let their tiles differ."""
    functions = {call.stage.function for call in calls}
    if (
        not collation.geometry.is_apart
        or functions.isdisjoint(_CUTS)
        or functions & set(_COLLATIONS)
    ):
        return calls
    return [*calls, *reader.stage_calls([{"op": "pad"}])]


def collation_of(config: Config) -> Collation:
    """Return how a config's images become the rows of a batch."""
    geometry = [call for call in config.calls if call.stage.kind is StageKind.GEOMETRY]
    cuts = [call for call in config.calls if call.stage.function in _CUTS]
    calls = [call for call in config.calls if call.stage.function in _COLLATIONS]
    _check_order(config, geometry, cuts)
    _check_order(config, geometry, calls)
    if (
        cuts
        and calls
        and ({"stack", "pad_to"} & set(cuts[0].arguments) or "align" in calls[0].arguments)
    ):
        raise ConfigError(f"{calls[0].place}: it cannot be combined with {cuts[0].place}")
    kind, keys = Collation, {}
    for call in cuts + calls:
        kind, keys = (_CUTS | _COLLATIONS)[call.stage.function], call.arguments
    collation = kind(Geometry(geometry, bool(cuts and calls)), keys, config.input.max_pixels)
    if config.input.kind == "video":
        collation.depth = keys.get("frames", 1)
        _check_video(config, collation, cuts)
    else:
        collation.is_nested = config.output.nested
    for name, branch in branches_of(config).items():
        with located(branch.name):
            collation.add_branch(name, collation_of(branch))
    with located("[output]"):
        _check_output(config, collation, cuts)
    if (size := collation.size) and size[0] * size[1] > collation.limit:
        raise ConfigError(
            f"it makes {size[1]}x{size[0]} pixels, above [input] max_pixels = {collation.limit:,}"
        )
    return collation


def _check_video(config: Config, collation: Collation, cuts: list[StageCall]) -> None:
    geometry, output = collation.geometry, config.output
    if output.layout == "strip" or branches_of(config):
        raise ConfigError(
            'kind = "video" cannot be combined with layout = "strip" '
            "or outputs with stages of their own"
        )
    is_plain = collation.is_direct and not cuts and "border" not in collation.keys
    if (geometry.counts_frames or collation.depth > 1) and not is_plain:
        raise ConfigError(
            "a size rule that counts frames, or a patch of several, cannot be combined with tiles, "
            "a resize in floats or a patch's border"
        )


def _check_order(config: Config, geometry: list[StageCall], collation: list[StageCall]) -> None:
    calls = config.calls
    for call in geometry + collation:
        if config.input.kind == "tensor":
            raise ConfigError(f'{call.place}: it works on images, not on kind = "tensor"')
    for call, before in zip(geometry, calls, strict=False):
        if before is not call:
            raise ConfigError(
                f"{call.place}: it works on 8-bit pixels; move it before {before.place}"
            )
        if call.start or (call.save and call is not geometry[-1]):
            raise ConfigError(
                f"{call.place}: geometry takes no 'from', and only its last stage takes 'save'"
            )
    if len(collation) > 1:
        raise ConfigError(f"{collation[1].place}: it cannot be combined with {collation[0].place}")
    for call in collation:
        # These would see one patch at a time, or add in an order that depends on the batch.
        is_patches = call.stage.function is layout.patches
        others = calls[: calls.index(call)] if is_patches else calls
        if is_patches or call.arguments.get("align") == "center":
            for other in others:
                if other.stage.kind is StageKind.AXES and other.arguments.get("axis") != "channel":
                    raise ConfigError(f"{call.place}: it cannot be combined with {other.place}")


def _check_output(config: Config, collation: Collation, cuts: list[StageCall]) -> None:
    output, is_image = config.output, config.input.kind != "tensor"
    is_video = config.input.kind == "video"
    if output.pad_frames and not (is_video and output.nested and collation.depth == 1):
        raise ConfigError("key 'pad_frames' needs clips that are `nested`, and single frames")
    if output.nested and is_video and collation.geometry.is_apart:
        raise ConfigError("key 'nested' needs frames that each give one picture")
    is_even = not collation.geometry.is_apart or cuts[0].stage.function is tiles.quarters
    if output.nested and not (
        is_image and is_even and (collation.is_stacked or not collation.piece)
    ):
        raise ConfigError("key 'nested' needs images that all give the same number of rows")
    last = config.calls[-1] if config.calls else None
    if output.layout == "strip" and not (
        last
        and last.stage.function is layout.patches
        and not (last.arguments.get("flatten", True) or collation.is_stacked)
        and last.arguments.get("frames", 1) == 1
    ):
        raise ConfigError('layout = "strip" needs a last stage of plain, unflattened patches')
    collation.is_shared = output.layout == "strip" or bool(collation.branches) or output.pad_frames
    for name, spec in output.extra.items():
        with located("key 'extra'"):
            extra = extras.parse(spec, is_video)
            if name in (output.name, "__metadata__"):
                raise ConfigError(f"the name {name!r} is taken")
            if extra.of is not None and extra.of not in collation.branches:
                raise ConfigError(f"key 'of': {extra.of!r} is no output with stages of its own")
        own = collation.branches[extra.of] if extra.of else collation
        offered = ["", own.pieces, f"stacked {own.pieces}" * own.is_stacked]
        if extra.kind.needs not in offered or not is_image:
            raise ConfigError(f"{extra.name!r} needs {extra.kind.needs or 'images'}")
        if own.geometry.is_bgr != collation.geometry.is_bgr or not (own.size or own is collation):
            raise ConfigError(f"{name!r} needs one size, and the main output's order of channels")
        collation.is_shared |= extra.kind.of_batch

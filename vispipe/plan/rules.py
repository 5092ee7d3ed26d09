"""Chooses a config's collation, and refuses the stages and outputs that cannot go with it."""

from dataclasses import replace

from vispipe.base.errors import ConfigError
from vispipe.base.schema import located
from vispipe.config import extras, reader
from vispipe.config.model import Config, Output, StageCall
from vispipe.plan.collation import Collation
from vispipe.plan.geometry import Geometry
from vispipe.plan.mixed import Padded, Patched, Tiled
from vispipe.plan.samples import SampleGeometry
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
    branches: dict[str, Config] = {}
    for name, spec in config.output.extra.items():
        if isinstance(spec, dict) and "stages" in spec:
            with located(f"[output]: extra {name!r}"):
                if len(branches) == MAX_BRANCHES:
                    raise ConfigError(f"at most {MAX_BRANCHES} extra outputs may have stages")
                calls = reader.stage_calls(spec["stages"])
                for call in calls:
                    stage = call.stage
                    if stage.kind is StageKind.AXES or stage.function in (*_COLLATIONS, warp):
                        raise ConfigError(f"{call.place}: only the main output can have it")
            output = Output(name=name, dtype=config.output.dtype)
            branches[name] = replace(config, name=f"extra {name!r}", calls=calls, output=output)
    return branches


def runnable(calls: list[StageCall], collation: Collation) -> list[StageCall]:
    """Return a config's first stages, with a `pad` if only a later one let their tiles differ."""
    functions = {call.stage.function for call in calls}
    needs_pad = not functions.isdisjoint(_CUTS) and functions.isdisjoint(_COLLATIONS)
    if not (collation.geometry.is_apart and needs_pad):
        return calls
    return [*calls, *reader.stage_calls([{"op": "pad"}])]


def collation_of(config: Config) -> Collation:
    """Return how a config's images become the rows of a batch."""
    geometry = [call for call in config.calls if call.stage.kind is StageKind.GEOMETRY]
    cuts = [call for call in config.calls if call.stage.function in _CUTS]
    calls = [call for call in config.calls if call.stage.function in _COLLATIONS]
    _check_order(config, geometry, cuts)
    _check_order(config, geometry, calls)
    if cuts and calls:
        stacks_tiles = "stack" in cuts[0].arguments or "pad_to" in cuts[0].arguments
        if stacks_tiles or "align" in calls[0].arguments:
            raise ConfigError(f"{calls[0].place}: it cannot be combined with {cuts[0].place}")
    kind = Collation
    keys = {}
    for call in cuts + calls:  # the last one decides
        kind = (_CUTS | _COLLATIONS)[call.stage.function]
        keys = call.arguments
    policy = config.input
    is_apart = bool(cuts and calls)
    if policy.samples == "keep":
        bands = len(policy.bands) if policy.bands else None
        collation = kind(SampleGeometry(geometry, is_apart, bands), keys, policy.max_pixels)
    else:
        collation = kind(Geometry(geometry, is_apart), keys, policy.max_pixels)
    if config.input.kind == "video":
        collation.depth = keys.get("frames", 1)
        _check_video(config, collation, cuts)
    else:
        collation.is_nested = config.output.nested
    for name, branch in branches_of(config).items():
        with located(branch.name):
            collation.add_branch(name, collation_of(branch))
            _check_branch(collation.branches[name].geometry, collation.geometry)
    with located("[output]"):
        _check_output(config, collation, cuts)
    size = collation.size
    if size and size[0] * size[1] > collation.limit:
        raise ConfigError(
            f"it makes {size[1]}x{size[0]} pixels, above [input] max_pixels = {collation.limit:,}"
        )
    return collation


def _check_branch(branch: Geometry, main: Geometry) -> None:
    if not isinstance(main, SampleGeometry):
        if branch.channels == 1:
            raise ConfigError("only the main output can have one channel")
    elif branch.is_in_floats != main.is_in_floats:
        raise ConfigError(
            'with [input] samples = "keep", all outputs have their geometry in f32, or none; '
            "begin the one that has no `match` of torch's with `to_float`"
        )


def _check_video(config: Config, collation: Collation, cuts: list[StageCall]) -> None:
    geometry = collation.geometry
    output = config.output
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
    pixels = "the stored samples" if config.input.samples == "keep" else "8-bit pixels"
    if config.input.kind == "tensor" and (on_images := geometry + collation):
        raise ConfigError(f'{on_images[0].place}: it works on images, not on kind = "tensor"')
    for call, before in zip(geometry, calls, strict=False):
        if before is not call:
            raise ConfigError(f"{call.place}: it works on {pixels}; move it before {before.place}")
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


def _ends_in_plain_patches(config: Config, collation: Collation) -> bool:
    """Return whether the last stage cuts single frames into patches, unflattened and unpadded."""
    if not config.calls or config.calls[-1].stage.function is not layout.patches:
        return False
    keys = config.calls[-1].arguments
    if keys.get("flatten", True) or collation.is_stacked:
        return False
    return bool(keys.get("frames", 1) == 1)


def _check_output(config: Config, collation: Collation, cuts: list[StageCall]) -> None:
    output = config.output
    is_image = config.input.kind != "tensor"
    is_video = config.input.kind == "video"
    if output.pad_frames and not (is_video and output.nested and collation.depth == 1):
        raise ConfigError("key 'pad_frames' needs clips that are `nested`, and single frames")
    if output.nested and is_video and collation.geometry.is_apart:
        raise ConfigError("key 'nested' needs frames that each give one picture")
    is_even = not collation.geometry.is_apart or cuts[0].stage.function is tiles.quarters
    has_fixed_rows = collation.is_stacked or not collation.piece
    if output.nested and not (is_image and is_even and has_fixed_rows):
        raise ConfigError("key 'nested' needs images that all give the same number of rows")
    if output.layout == "strip" and not _ends_in_plain_patches(config, collation):
        raise ConfigError('layout = "strip" needs a last stage of plain, unflattened patches')
    collation.is_shared = output.layout == "strip" or bool(collation.branches) or output.pad_frames
    for name, spec in output.extra.items():
        with located("key 'extra'"):
            extra = extras.parse(spec, is_video)
            if name in (output.name, "__metadata__"):
                raise ConfigError(f"the name {name!r} is taken")
            if extra.of is not None and extra.of not in collation.branches:
                raise ConfigError(f"key 'of': {extra.of!r} is no output with stages of its own")
        described = collation.branches[extra.of] if extra.of else collation
        offered = ["", described.pieces]
        if described.is_stacked:
            offered.append(f"stacked {described.pieces}")
        has_size = described.size or described is collation
        if extra.kind.needs not in offered or not is_image:
            raise ConfigError(f"{extra.name!r} needs {extra.kind.needs or 'images'}")
        if described.geometry.is_bgr != collation.geometry.is_bgr or not has_size:
            raise ConfigError(f"{name!r} needs one size, and the main output's order of channels")
        collation.is_shared |= extra.kind.of_batch

"""Chooses a config's framing, and refuses the stages and outputs that cannot go with it."""

from vispipe.base.errors import ConfigError, unknown
from vispipe.config.extras import EXTRAS
from vispipe.config.model import Config, StageCall
from vispipe.plan.framing import Framing, Padded, Patched, Tiled
from vispipe.plan.geometry import Geometry
from vispipe.stages import Kind, layout, tiles

# The stages that let images of different sizes share a batch.
_FRAMINGS: dict[object, type[Framing]] = {
    layout.pad: Padded,
    layout.patches: Patched,
    tiles.tiles: Tiled,
    tiles.strips: Tiled,
}


def framing_of(config: Config) -> Framing:
    """Return how a config's images become the rows of a batch."""
    geometry = [call for call in config.calls if call.stage.kind is Kind.GEOMETRY]
    calls = [call for call in config.calls if call.stage.function in _FRAMINGS]
    _check_order(config, geometry, calls)
    kind, keys = (
        (_FRAMINGS[calls[0].stage.function], calls[0].arguments) if calls else (Framing, {})
    )
    framing = kind(Geometry(geometry), keys, config.input.max_pixels)
    _check_extras(config, framing)
    if (size := framing.size) and size[0] * size[1] > framing.limit:
        raise ConfigError(
            f"it makes {size[1]}x{size[0]} pixels, above [input] max_pixels = {framing.limit:,}"
        )
    return framing


def _check_order(config: Config, geometry: list[StageCall], framing: list[StageCall]) -> None:
    calls = config.calls
    for call in geometry + framing:
        if config.input.kind != "image":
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
    if len(framing) > 1:
        raise ConfigError(f"{framing[1].place}: it cannot be combined with {framing[0].place}")
    for call in framing:
        # These would see one patch at a time, or add in an order that depends on the batch.
        is_patches = call.stage.function is layout.patches
        others = calls[: calls.index(call)] if is_patches else calls
        if is_patches or call.arguments.get("align") == "center":
            for other in others:
                if other.stage.kind is Kind.AXES and other.arguments.get("axis") != "channel":
                    raise ConfigError(f"{call.place}: it cannot be combined with {other.place}")


def _check_extras(config: Config, framing: Framing) -> None:
    offered = ["", framing.pieces, f"stacked {framing.pieces}" * framing.is_stacked]
    for name, kind in config.output.extra.items():
        if kind not in EXTRAS:
            raise ConfigError(f"[output]: key 'extra': {unknown('kind', kind, EXTRAS)}")
        if EXTRAS[kind].needs not in offered or config.input.kind != "image":
            raise ConfigError(f"[output]: {kind!r} needs {EXTRAS[kind].needs or 'images'}")
        if name in (config.output.name, "__metadata__"):
            raise ConfigError(f"[output]: key 'extra': the name {name!r} is taken")

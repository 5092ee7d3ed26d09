"""A config's geometry stages, as one function from an image's size to its views."""

from collections.abc import Sequence
from contextlib import suppress

from vispipe.base.errors import ConfigError, InputError
from vispipe.config.model import StageCall
from vispipe.geometry.views import Tiles, View
from vispipe.stages.geometry import channel_order, fixed_size
from vispipe.stages.sizes import Pair

# A stage checks its keys when it runs, and it runs only on sizes that the earlier ones accept.
_TRIAL_SIZES = ((1, 1), (512, 512), (4999, 4999), (480, 640), (1001, 333), (5000, 7001))


class Geometry:
    """The stages that work on 8-bit pixels. Each view that they give makes one sheet."""

    def __init__(self, calls: Sequence[StageCall]) -> None:
        self.calls = calls
        self.name = " + ".join(call.stage.name for call in calls) or "copy"
        orders = [call.arguments["order"] for call in calls if call.stage.function is channel_order]
        self.is_bgr = orders[-1:] == ["bgr"]

    def check(self) -> None:
        """Raise ConfigError for a fault in any stage's keys."""
        for size in _TRIAL_SIZES:
            with suppress(InputError):
                self.views(*size)

    def views(self, height: int, width: int) -> tuple[View, ...]:
        """Return what the stages make of an upright image, or of `many`."""
        view: View | Tiles = View.whole(height, width)
        for call in self.calls:
            try:  # not `located`, since this runs for every new size
                if isinstance(view, View):
                    view = call.stage.function(view, **call.arguments)
                elif call.stage.function is not channel_order:
                    raise ConfigError("geometry cannot follow tiles")
            except ConfigError as error:
                raise ConfigError(f"{call.place}: {error}") from None
        return (view,) if isinstance(view, View) else view.sheets

    def fixed_size(self) -> Pair | None:
        """Return the size of every sheet, if a stage's keys settle it whatever the image."""
        for done, call in reversed(list(enumerate(self.calls, 1))):
            if size := fixed_size(call.stage.function, call.arguments):
                with suppress(InputError):
                    return Geometry(self.calls[done:]).views(*size)[0].size
        return None

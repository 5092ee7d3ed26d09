"""Runs a pipeline in an image processor's place, for each sort of call that has been compared."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

from PIL import Image

from vispipe import importers
from vispipe.base.dtypes import F32, DType
from vispipe.importers import live, torch_state
from vispipe.importers.comparison import noise
from vispipe.integrations import boxes, images, outputs
from vispipe.integrations.images import UNMATCHED, Nesting, Unmatched
from vispipe.integrations.outputs import Fixed, Ours, OutputForm
from vispipe.pipeline import Pipeline, plan_of

T = TypeVar("T")
# The test images are a small one, a tall one, and one above the usual limits.
_SIZES = ((97, 104), (437, 121), (701, 1506))
_ORDER = 0, 1, 2, 1, 1, 0  # no two samples hold the same images
_WHITE = [255, 255, 255]


class Refused(Unmatched):
    """The reference itself raises on calls of some sort."""


class Comparisons(Generic[T]):
    """What each sort of call has shown. A sort is compared only when it is first seen."""

    def __init__(self) -> None:
        self._outcomes: dict[Hashable, T | Unmatched] = {}

    def outcome(self, sort: Hashable, compare: Callable[..., T], *arguments: Any) -> T:
        """Return what `compare` gave for this sort, or raise Unmatched with its cause."""
        if sort not in self._outcomes:
            try:
                self._outcomes[sort] = compare(*arguments)
            except UNMATCHED as error:  # its traceback would keep the processor alive
                error_type = Refused if type(error) is Refused else Unmatched
                self._outcomes[sort] = error_type(str(error))
        if isinstance(outcome := self._outcomes[sort], Unmatched):
            raise type(outcome)(str(outcome))
        return outcome


class _Recipe(NamedTuple):
    """How a pipeline's outputs become a processor's result."""

    dtype: DType  # of the main output
    mapping: Any  # the type of the result, or None if that is the main output alone
    forms: dict[frozenset[str], list[OutputForm | Fixed]]  # for each set of our outputs so far
    shown: set[str] | None  # the unevenness in the examples, if the forms depend on it
    mixes_sizes: bool  # whether the processor took images of different sizes together


class ImageMatch:
    """An image processor's settings, with the options of a call, as a pipeline.

    It keeps neither, so each method is given them again. They must not have changed.
    """

    def __init__(self, reference: Any, options: Mapping[str, Any], device: str) -> None:
        config = importers.of_call(reference, options)
        output = config.setdefault("output", {})
        if any(stage.get("stack") for stage in config["stages"]):
            output["extra"] = output.get("extra", {}) | outputs.TILING
        alpha = _WHITE if images.lays_alpha_on_white(reference, options) else "drop"
        config["input"] = config.get("input", {}) | {"orientation": False, "alpha": alpha}
        self._config = config
        self._name = output.get("name", "pixel_values")
        self._pipeline = cache(lambda dtype: Pipeline(config, device, dtype))
        self._takes_boxes = live.takes_boxes(reference.__class__)
        self._recipes = Comparisons[_Recipe]()

    def run(
        self,
        reference: Any,
        options: Mapping[str, Any],
        given: Any,
        people: Any,
        dtype: DType | None,
    ) -> Any:
        """Return the result of a call, perhaps with its main output already in `dtype`.

        `given` is the call's argument of images. `people` is its boxes, for a pose processor.
        """
        flat, nesting = images.unnest(given)
        flat = [images.fetched(x, reference) if isinstance(x, str) else x for x in flat]
        kinds, inputs = zip(*[images.as_input(x, reference, options) for x in flat], strict=True)
        # Every kind of image in the call must have passed its comparison.
        recipes = [self.recipe(reference, options, nesting, kind) for kind in set(kinds)]
        recipe = recipes[0]
        if dtype is None or recipe.dtype != F32:
            dtype = recipe.dtype
        pipe = self._pipeline(dtype)
        if not recipe.mixes_sizes and len(set(map(_size_of, flat))) > 1:
            raise Unmatched("it does not take the test images of different sizes together")
        if live.backend_of(reference) != "torchvision":
            check_sides(flat)
        ours = self._ours(pipe, list(inputs), people, nesting)
        if recipe.shown is not None and not ours.unevenness() <= recipe.shown:
            raise Unmatched("test images do not show how it groups unequal numbers of tiles")
        if (forms := recipe.forms.get(frozenset(ours.tensors))) is None:
            raise Unmatched("test images do not show which outputs it gives for these sizes")
        named = {form.name: form.of(ours) for form in forms}
        return recipe.mapping(named) if recipe.mapping else named[self._name]

    def _ours(self, pipe: Pipeline, inputs: list[object], people: Any, nesting: Nesting) -> Ours:
        transforms = None
        if self._takes_boxes:
            transforms = boxes.transforms(people, len(inputs), self._config["stages"][0]["size"])
        return Ours(pipe(inputs, transforms=transforms), nesting.lengths)

    def recipe(
        self, reference: Any, options: Mapping[str, Any], nesting: Nesting, kind: str
    ) -> _Recipe:
        """Return how to serve calls of one sort, which are compared when they are first seen."""
        key = nesting.typical(), kind
        return self._recipes.outcome(key, self._compare, reference, options, *key)

    def _compare(
        self, reference: Any, options: Mapping[str, Any], nesting: Nesting, kind: str
    ) -> _Recipe:
        """Run both on the CPU, which gives the bits that a GPU would, with nothing to compile."""
        if cause := torch_state.other_arithmetic(self._config):
            raise Unmatched(cause)
        count = sum(nesting.lengths)
        samples = [images.KINDS[kind](noise(*size)) for size in _SIZES]
        inputs = [images.as_input(image, reference, options)[1] for image in samples]
        # A test call is a list of `count` indices into `samples`.
        order = iter(_ORDER)
        calls = [list(itertools.islice(order, count)) for _ in range(0, len(samples), count)]
        uniform = [[index] * count for index in range(len(samples))]
        with Pipeline(self._config, "cpu") as pipe:
            if nesting.holder == "stack" or pipe(inputs, on_error="skip").errors:
                calls = uniform  # sizes cannot mix
            elif plan_of(pipe).branches and count > 1:
                calls.append(uniform[0])  # small images may leave an output out

        def people(call: list[int]) -> list[list[list[float]]]:
            return [boxes.SAMPLES[k:] for k in call]

        def result(call: list[int]) -> Any:
            beside = [people(call)] if self._takes_boxes else []
            try:
                return reference(nesting.hold([samples[k] for k in call]), *beside, **options)
            except Exception as error:  # anything that the other library raises
                raise Refused(f"it cannot be compared on such images: {error}") from None

        try:
            theirs = list(map(result, calls))
            mixes_sizes = True
        except Refused:  # some cannot stack what vispipe pads
            calls = uniform
            theirs = list(map(result, calls))
            mixes_sizes = False
        mapping = type(theirs[0]) if isinstance(theirs[0], Mapping) else None
        if mapping is None:
            theirs = [{self._name: output} for output in theirs]
        dtype = outputs.dtype_of(theirs[0].get(self._name, 0))
        with Pipeline(self._config, "cpu", dtype) as pipe:
            ours = [self._ours(pipe, [inputs[k] for k in c], people(c), nesting) for c in calls]
        forms = outputs.learn(ours, theirs, "images")
        grouped = [form for form in forms.values() if isinstance(form, OutputForm)]
        is_plain = all(form.grouping is Ours.whole and not form.containers for form in grouped)
        shown = None if is_plain else set[str]().union(*map(Ours.unevenness, ours))
        by_names = {
            frozenset(our_result.tensors): [forms[name] for name in their_result]
            for our_result, their_result in zip(ours, theirs, strict=True)
        }
        return _Recipe(dtype, mapping, by_names, shown, mixes_sizes)


def _size_of(image: Any) -> tuple[int, ...]:
    """Return an array's or a tensor's shape, or a PIL image's size."""
    return tuple(getattr(image, "shape", image.size))


def check_sides(flat: list[images.CallImage]) -> None:
    """Refuse the shapes on which code that works through NumPy and Pillow has ways of its own.

    It may take a few rows for channels, and Pillow 12 resizes a very tall image in another order.
    """
    for image in flat:
        if isinstance(image, Image.Image):
            width, height = image.size
        else:
            _, width, height = sorted(image.shape)  # the shortest axis is the channels'
        if min(height, width) <= 4 or height > 100 * width:
            raise Unmatched("an image is extremely thin")

"""The replies. That of /predict comes from a table by task, with a general form for any other."""

from collections.abc import Callable, Mapping, Set
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import orjson

from vispipe.base.dtypes import F32, F64, Array
from vispipe.base.errors import Error, quoted, shape_text
from vispipe.inputs import arrays
from vispipe.server.refusals import bad_request

_MAX_LISTED_AT_ONCE = 1 << 16


class Answer(NamedTuple):
    """What the model has made of one image."""

    outputs: Mapping[str, Any]  # its entries on the host, by the name of the output
    size: int  # about how many values they hold
    # The outputs that are finite f32 in its whole batch. To look at each image's costs a tenth of a
    # request, since NumPy lets go of the GIL for it.
    checked: Set[str]


class Range(NamedTuple):
    """What a request may ask of a model, and what it gets if it does not ask."""

    top_k: int | None = None
    max_top_k: int | None = None  # None if the model gives all the classes that it has
    threshold: float | None = None
    min_threshold: float = 0.0
    activation: str | None = None  # what has made the scores, if that is known


class Parameters(msgspec.Struct, forbid_unknown_fields=True):
    """This model takes no parameters."""


class ClassifyParameters(Parameters):
    """`function_to_apply` must be the function that the model applies anyway."""

    top_k: Annotated[int, msgspec.Meta(ge=1)] | None = None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class DetectParameters(Parameters):
    """`threshold` is the score that a box must pass."""

    threshold: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None


class EmbedParameters(Parameters):
    """`normalize` gives the vector a length of 1. `dimensions` must be the model's own."""

    normalize: bool | None = None
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    encoding_format: Literal["float"] | None = None


class Label(msgspec.Struct):
    label: str
    score: float


class Box(msgspec.Struct):
    """In whole pixels of the upright image."""

    xmin: int
    ymin: int
    xmax: int
    ymax: int


class Detection(Label):
    box: Box


def _labels(answer: Answer, asked: ClassifyParameters, allowed: Range) -> list[Label]:
    if asked.function_to_apply not in (None, allowed.activation):
        applied = quoted(allowed.activation) if allowed.activation else "a function of its own"
        raise bad_request(f"function_to_apply cannot be changed: this model applies {applied}")
    count = asked.top_k or allowed.top_k
    labels = answer.outputs["labels"]
    if count and count > len(labels) == allowed.max_top_k:
        raise bad_request(f"top_k is {count:,}, but this server gives at most {len(labels)}")
    scores = _finite(answer, "scores")
    best = (-scores).argsort(kind="stable")[:count].tolist()
    return [Label(str(labels[number]), scores.item(number)) for number in best]


def _detections(answer: Answer, asked: DetectParameters, allowed: Range) -> list[Detection]:
    threshold = allowed.threshold if asked.threshold is None else asked.threshold
    scores = _finite(answer, "scores")
    kept = np.arange(len(scores))
    if threshold is not None:
        if threshold < allowed.min_threshold:
            raise bad_request(
                f"threshold is {threshold}, but this server has only the boxes "
                f"above {allowed.min_threshold}"
            )
        kept = kept[scores > threshold]
    labels = answer.outputs["labels"]
    corners = _finite(answer, "boxes", axes=2)[kept].tolist() if len(kept) else []
    return [
        Detection(str(labels[number]), scores.item(number), Box(*map(int, box)))
        for number, box in zip(kept.tolist(), corners, strict=True)
    ]


def vector(answer: Answer, dimensions: int | None) -> Array:
    """Return an image's embedding, f32 [features]."""
    embedding = _finite(answer, "embedding")
    if dimensions not in (None, len(embedding)):
        # Only a model that was trained for it keeps its meaning in a part of its vector.
        raise bad_request(f"dimensions cannot be changed: this model gives {len(embedding):,}")
    return embedding


def _embedding(answer: Answer, asked: EmbedParameters, allowed: Range) -> Any:
    embedding = vector(answer, asked.dimensions)
    if asked.normalize:
        embedding = embedding / (np.linalg.norm(embedding.astype(float)) or 1)
    return embedding


def _general(answer: Answer, asked: Parameters, allowed: Range) -> Any:
    return answer.outputs


def _finite(answer: Answer, name: str, axes: int = 1) -> Array:
    """Return an entry as f32. A null in place of one of its numbers would only break clients."""
    array = np.asarray(answer.outputs[name], F32)
    if array.ndim != axes:
        raise Error(f"the output {name!r} has the shape {shape_text(array.shape)} for one image")
    if name not in answer.checked and not np.isfinite(array).all():
        raise Error(f"the output {name!r} holds NaN or infinity")
    return array


class Form(NamedTuple):
    """How one task is asked and answered."""

    outputs: frozenset[str]  # by which a user's own function is known to do the task
    parameters: type[Parameters]
    reply: Callable[[Answer, Any, Range], Any]
    reply_type: Any  # for the OpenAPI page
    is_always_listed: bool = False  # whether a lone image's reply stands in a list too


GENERAL = Form(frozenset(), Parameters, _general, dict[str, Any])
FORMS = {
    "embed": Form(frozenset({"embedding"}), EmbedParameters, _embedding, list[float], True),
    "classify": Form(frozenset({"labels", "scores"}), ClassifyParameters, _labels, list[Label]),
    "detect": Form(
        frozenset({"boxes", "labels", "scores"}), DetectParameters, _detections, list[Detection]
    ),
}


def _plain(value: Any) -> Any:
    """Return an array as lists or JSON. A large one goes in parts, between which others run."""
    if not isinstance(value, np.ndarray | np.generic):
        if not arrays.is_array(value):
            raise Error(f"the model's output holds a {type(value).__name__}, which JSON cannot")
        value = arrays.to_host(value)
    if value.size > _MAX_LISTED_AT_ONCE and value.ndim > 1:
        return [msgspec.Raw(to_json(part)) for part in value]
    if value.dtype == F32 and value.ndim == 1:  # embeddings are most of the numbers in replies
        return msgspec.Raw(orjson.dumps(np.asarray(value, F64), option=orjson.OPT_SERIALIZE_NUMPY))
    return value.tolist()


to_json: Callable[[Any], bytes] = msgspec.json.Encoder(enc_hook=_plain).encode  # NaN gives null


class Embedding(msgspec.Struct):
    """`embedding` is a list of numbers, or the base64 of little-endian f32."""

    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    total_tokens: int = 0


class Embeddings(msgspec.Struct):
    model: str
    data: list[Embedding]
    usage: Usage
    object: Literal["list"] = "list"


class ModelCard(msgspec.Struct):
    id: str
    created: int
    owned_by: str = "vispipe"
    object: Literal["model"] = "model"


class Models(msgspec.Struct):
    data: list[ModelCard]
    object: Literal["list"] = "list"


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str


def embeddings(vectors: list[Array], name: str, in_base64: bool) -> bytes:
    """Return the reply of /v1/embeddings, given each image's f32 [features]."""
    # msgspec writes bytes as base64.
    values: list[Any] = [x.astype("<f4").tobytes() if in_base64 else x for x in vectors]
    data = [Embedding(index, value) for index, value in enumerate(values)]
    return to_json(Embeddings(name, data, Usage()))

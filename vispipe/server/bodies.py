"""Takes the files and the parameters out of a request's body.

Text is only ever decoded as base64, so nothing that a client writes can name a file or a URL.
"""

import re
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import parse_qsl

import msgspec
from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from vispipe.base.errors import shortened
from vispipe.server.inline_files import IMAGES_ONLY, InlineFiles
from vispipe.server.refusals import Cause, bad_request, of_image, too_many_images
from vispipe.server.replies import EmbedParameters, Parameters

T = TypeVar("T")
# The event loop itself parses a body of up to this size. A larger one is read in such parts.
QUICK_BYTES = 1 << 19
_QUICK_FILE_BYTES = 1 << 22  # a bare file needs no parsing, so it may be larger
_JSON = re.compile(rb'(?:\xef\xbb\xbf)?\s{0,4096}(\{)\s{0,4096}["}]')
_MAX_FIELDS = 32  # of a form or a query, beside its files
_MAX_FIELD_BYTES = 4096
_FILE_FIELDS = ("file", "files", "image", "images", "inputs")
_MAX_MESSAGE = 300


class Content(NamedTuple):
    """What a request asks."""

    files: list[bytes]
    parameters: Any
    is_list: bool = False  # whether its reply is a list with an entry for each file


class PredictBody(msgspec.Struct, forbid_unknown_fields=True):
    """Each of `inputs` is an image file as base64, or as a data URI."""

    inputs: str | list[str]
    parameters: dict[str, Any] | None = None
    options: dict[Literal["use_cache", "wait_for_model"], bool] | None = None  # of no effect here
    # Hugging Face's client puts the parameters of an embedding here.
    normalize: bool | None = None
    dimensions: int | None = None
    encoding_format: str | None = None


class ImageUrl(msgspec.Struct, forbid_unknown_fields=True):
    """`url` is a data URI. Nothing is fetched."""

    url: str
    detail: Literal["auto"] | None = None


class Part(msgspec.Struct, forbid_unknown_fields=True):
    """A part of a message. Text is refused unless it is empty."""

    type: Literal["image_url", "text"]
    image_url: ImageUrl | str | None = None
    text: str | None = None


class Entry(msgspec.Struct, forbid_unknown_fields=True):
    """Either an `image`, as a data URI or base64, or a message with `role` and `content`."""

    image: str | None = None
    text: str | None = None
    role: str | None = None
    content: str | list[Part] | None = None


class EmbeddingsBody(msgspec.Struct, forbid_unknown_fields=True):
    """The images stand in either `input` or `messages`. A conversation has exactly one."""

    input: str | list[str | Entry | list[Entry]] | Entry | None = None
    messages: list[Entry | list[Entry]] | None = None
    modality: Literal["image"] | None = None
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    user: str | None = None


def is_quick(body: bytes, content_type: bytes) -> bool:
    """Return whether a body takes less time to read than to hand to another thread."""
    if len(body) <= QUICK_BYTES:
        return True
    return len(body) <= _QUICK_FILE_BYTES and not (_JSON.match(body) or _is_form(content_type))


def of_predict(
    body: bytes, content_type: bytes, query: bytes, kind: type[Parameters], max_images: int
) -> Content:
    """Read a body by its first bytes, since clients label a file in any way or none."""
    texts = _query(query) if query else {}
    values: dict[str, Any] = {}
    is_list = False
    if start := _JSON.match(body):
        inline = InlineFiles(body, start.start(1), max_images)
        request = _decoded(inline.json, PredictBody)
        is_list = not isinstance(request.inputs, str)
        images = [request.inputs] if isinstance(request.inputs, str) else request.inputs
        files = inline.files(images)
        values = {name: getattr(request, name) for name in EmbedParameters.__struct_fields__}
        values |= request.parameters or {}
    elif boundary := _boundary(body, content_type):
        form = _Form(boundary, max_images)
        form.read(body)
        files = form.files
        is_list = len(files) > 1
        texts |= form.fields
        if "parameters" in texts:
            values = _decoded(texts.pop("parameters"), dict[str, Any])
    else:
        files = [body]
    given = texts | {name: value for name, value in values.items() if value is not None}
    if not given:
        return Content(files, kind(), is_list)
    try:
        parameters = msgspec.convert(given, kind, strict=not texts)
    except msgspec.ValidationError as error:
        taken = ", ".join(kind.__struct_fields__) or "none"
        raise bad_request(f"parameters: {_said(error)}; this model takes {taken}") from None
    return Content(files, parameters, is_list)


def of_embeddings(body: bytes, max_images: int) -> Content:
    start = _JSON.match(body)
    if not start:
        raise bad_request("the body must be a JSON object")
    inline = InlineFiles(body, start.start(1), max_images)
    request = _decoded(inline.json, EmbeddingsBody)
    if request.input and request.messages:
        raise bad_request("give `input` or `messages`, not both")
    given = request.input or request.messages or []
    entries: list[Any] = given if isinstance(given, list) else [given]
    if entries and all(isinstance(entry, Entry) and entry.role for entry in entries):
        entries = [entries]  # these are the messages of one conversation
    files = inline.files([_image_in(entry, index) for index, entry in enumerate(entries)])
    return Content(files, request, True)


def _image_in(entry: str | Entry | list[Entry], index: int) -> str:
    """Return the one image of an entry of `input`, or of a conversation."""
    if isinstance(entry, str):
        return entry
    images = []
    for message in entry if isinstance(entry, list) else [entry]:
        parts = message.content or []
        if message.text or isinstance(parts, str) or any(part.text for part in parts):
            raise of_image(Cause.BAD_REQUEST, index, f"it has text, but {IMAGES_ONLY}")
        urls = [message.image, *(part.image_url for part in parts)]
        images += [url.url if isinstance(url, ImageUrl) else url for url in urls if url]
    if len(images) != 1:
        cause = f"one vector needs exactly one image, and this entry has {len(images):,}"
        raise of_image(Cause.BAD_REQUEST, index, cause)
    return images[0]


def _decoded(text: bytes | str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        raise bad_request(f"this server does not take that JSON: {_said(error)}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise bad_request(f"the JSON is not valid: {_said(error)}") from None


def _said(error: Exception) -> str:
    """Return a parser's message, which may quote a name of any length."""
    return shortened(str(error)[: 4 * _MAX_MESSAGE], _MAX_MESSAGE)


def _query(query: bytes) -> dict[str, Any]:
    try:
        return dict(parse_qsl(query.decode("latin-1"), True, max_num_fields=_MAX_FIELDS))
    except ValueError:
        raise bad_request("the query has too many parameters") from None


def _is_form(content_type: bytes) -> bool:
    return content_type[:10].lower() == b"multipart/"


def _boundary(body: bytes, content_type: bytes) -> bytes | None:
    """Return the boundary of a multipart body, or None for any other."""
    if not _is_form(content_type):
        return None
    boundary = parse_options_header(content_type[:_MAX_FIELD_BYTES])[1].get(b"boundary")
    return boundary if boundary and b"--" + boundary in body[:_MAX_FIELD_BYTES] else None


class _Form:
    """The files and the other fields of a multipart body, which never touch the disk."""

    def __init__(self, boundary: bytes, max_images: int) -> None:
        self.files: list[bytes] = []
        self.fields: dict[str, str] = {}
        self._boundary = boundary
        self._max_images = max_images
        self._parts = 0
        self._header = b""
        self._disposition = b""
        self._pieces: list[memoryview] = []
        self._is_whole = False

    def read(self, body: bytes) -> None:
        callbacks: Any = {
            "on_header_field": self._on_header,
            "on_header_value": self._on_header,
            "on_header_end": self._on_header_end,
            "on_part_data": self._on_data,
            "on_part_end": self._on_part_end,
            "on_end": self._on_end,
        }
        try:
            parser = MultipartParser(self._boundary, callbacks)
            for offset in range(0, len(body), QUICK_BYTES):
                parser.write(body[offset : offset + QUICK_BYTES])
        except ValueError as error:
            raise bad_request(f"the multipart body is not valid: {_said(error)}") from None
        if not self._is_whole:
            raise bad_request("the multipart body ends before its last boundary")

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]
        if len(self._header) > _MAX_FIELD_BYTES:
            raise ValueError("a header is too long")

    def _on_header_end(self) -> None:
        name = b"content-disposition"
        if self._header.lower().startswith(name):
            self._disposition = self._header[len(name) :]
        self._header = b""

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self._pieces.append(memoryview(data)[start:end])

    def _on_part_end(self) -> None:
        options = parse_options_header(self._disposition)[1]
        name = options.get(b"name", b"").decode("latin-1")
        content = b"".join(self._pieces)
        self._disposition = b""
        self._pieces.clear()
        self._parts += 1
        if name != "parameters" and (b"filename" in options or name in _FILE_FIELDS):
            self.files.append(content)
        elif len(content) > _MAX_FIELD_BYTES:
            raise ValueError("a long part has no filename")
        elif content:  # a browser also sends the fields that were left empty
            self.fields[name] = content.decode(errors="replace")
        if len(self.files) > self._max_images:
            raise too_many_images(self._max_images)
        if self._parts > self._max_images + _MAX_FIELDS:
            raise ValueError("it has too many fields")

    def _on_end(self) -> None:
        self._is_whole = True

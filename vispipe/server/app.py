"""The ASGI app: its routes, and a request's way from its headers to its reply.

It is plain ASGI, since one event loop must take thousands of requests a second.
"""

import asyncio
import logging
import os
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from vispipe.base.errors import InputError, ResourceError, is_out_of_memory
from vispipe.models.libraries import cause_of
from vispipe.server import bodies, metrics, openapi, replies
from vispipe.server.bodies import QUICK_BYTES, Content
from vispipe.server.costs import Costs
from vispipe.server.keys import Key
from vispipe.server.limits import Limits
from vispipe.server.model import Model
from vispipe.server.refusals import Cause, Refusal, bad_request, of_image
from vispipe.server.replies import Answer, ErrorDetail, to_json
from vispipe.server.scheduler import Failure
from vispipe.server.traffic import Message, Receive, Send, Traffic, Visit

T = TypeVar("T")
_log = logging.getLogger("vispipe")
_JSON = b"application/json"
_QUICK_VALUES = 1 << 14  # the event loop itself writes a reply of so many numbers
_LINGER_SECONDS = 5
_PAGES = ("/docs", "/openapi.json")


class _Request:
    def __init__(self, scope: Message, receive: Receive) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.content_type = self.headers.get(b"content-type", b"")
        self._receive = receive
        self._is_read = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._is_read = not message.get("more_body", False)
        return message

    @property
    def would_be_reset(self) -> bool:
        """Whether its connection closes with the reply, while its client may still be sending."""
        if self._is_read:
            return False
        closes = b"close" in self.headers.get(b"connection", b"").lower()
        return closes or self.scope.get("http_version") == "1.0"

    async def discard_body(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while not self._is_read:
                    await self.receive()


class _Route(NamedTuple):
    methods: tuple[str, ...]
    content_type: bytes
    answer: Callable[[_Request], Awaitable[bytes]]


class App:
    """A model behind HTTP. It answers 503 until it is given one."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._key = Key()
        self._model: Model | None = None
        # A server has one event loop, but a test's client may bring a new one for each request.
        self._traffic: dict[asyncio.AbstractEventLoop, Traffic] = {}
        self._metrics = metrics.Metrics(self._traffic.values())
        self._all_metrics: Callable[[], metrics.Families] = partial(own_metrics, self)
        # One thread for each, so that one body at a time is copied, and one odd file opened.
        self._parser = ThreadPoolExecutor(1, "vispipe-bodies")
        self._prober = ThreadPoolExecutor(1, "vispipe-headers")
        self._writer = ThreadPoolExecutor(1, "vispipe-replies")
        read = "GET", "HEAD"
        self._routes = {
            "/predict": _Route(("POST",), _JSON, self._predict),
            "/v1/embeddings": _Route(("POST",), _JSON, self._embeddings),
            "/v1/models": _Route(read, _JSON, self._models),
            "/health": _Route(read, _JSON, self._health),
            "/metrics": _Route(read, metrics.CONTENT_TYPE, self._metrics_text),
            "/docs": _Route(read, b"text/html; charset=utf-8", self._page),
            "/openapi.json": _Route(read, _JSON, self._description),
        }

    def _serve(self, model: Model) -> None:
        self._costs = Costs(model.plan, self._limits.max_pixels)
        self._created = int(time.time())
        model.download.on_batch = self._metrics.count_batch
        self._model = model

    def close(self) -> None:
        """Finish the images in the pipeline, and release its threads and memory."""
        model = self._model
        self._model = None
        if model:
            model.pipeline.close()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await _decline(scope, receive, send)
            return
        start = time.perf_counter()
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route = self._routes.get(path)
        request = _Request(scope, receive)
        try:
            body = await self._checked(route, path, request).answer(request)
            status = 200
            headers = [(b"content-type", self._routes[path].content_type)]
        except Exception as error:
            cause, message = self._explained(error)
            self._metrics.count_error(cause)
            body = _error_body(path, cause, message)
            status = cause.status
            headers = [(b"content-type", _JSON), *self._error_headers(cause, path)]
        headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if len(body) > QUICK_BYTES and (traffic := self._traffic.get(asyncio.get_running_loop())):
            await traffic.send_in_parts(body, send)
        elif request.would_be_reset:  # and many a client would then never read its refusal
            await send({"type": "http.response.body", "body": body, "more_body": True})
            await request.discard_body()
            await send({"type": "http.response.body", "body": b""})
        else:
            await send({"type": "http.response.body", "body": body})
        if route and "POST" in route.methods:
            self._metrics.count_request(path, status, time.perf_counter() - start)

    def _checked(self, route: _Route | None, path: str, request: _Request) -> _Route:
        if self._key.is_set and path != "/health":
            authorization = request.headers.get(b"authorization", b"")
            if not self._key.opens(authorization, is_page=path in _PAGES):
                raise Refusal(Cause.UNAUTHORIZED, "send the key as `Authorization: Bearer KEY`")
        if route is None:
            raise Refusal(Cause.NOT_FOUND, f"the routes are {', '.join(self._routes)}")
        if request.scope["method"] not in route.methods:
            raise Refusal(Cause.WRONG_METHOD, f"{path} takes {route.methods[0]}")
        return route

    def _ready(self) -> Model:
        if self._model is None:
            raise Refusal(Cause.NOT_READY)
        return self._model

    async def _health(self, request: _Request) -> bytes:
        self._ready()
        return b'{"status":"ok"}'

    async def _models(self, request: _Request) -> bytes:
        return to_json(replies.Models([replies.ModelCard(self._ready().name, self._created)]))

    async def _metrics_text(self, request: _Request) -> bytes:
        return await asyncio.to_thread(metrics.text, self._all_metrics)

    async def _page(self, request: _Request) -> bytes:
        return await asyncio.to_thread(openapi.page)

    async def _description(self, request: _Request) -> bytes:
        root = request.scope.get("root_path", "")
        describe = partial(openapi.description, self._ready(), self._limits, self._key.is_set, root)
        return to_json(await asyncio.to_thread(describe))

    async def _predict(self, request: _Request) -> bytes:
        model = self._ready()
        form = model.form
        query = request.scope.get("query_string", b"")

        def read(body: bytes, max_images: int) -> Content:
            return bodies.of_predict(body, request.content_type, query, form.parameters, max_images)

        def write(content: Content, answers: list[Answer]) -> bytes:
            parts = [to_json(form.reply(x, content.parameters, model.range)) for x in answers]
            is_list = content.is_list or form.is_always_listed
            return b"[%b]" % b",".join(parts) if is_list else parts[0]

        return await self._infer(request, model, read, write)

    async def _embeddings(self, request: _Request) -> bytes:
        model = self._ready()
        if not model.embeds:
            raise bad_request("this model gives no embeddings; use /predict, or --task embed")

        def write(content: Content, answers: list[Answer]) -> bytes:
            asked = content.parameters
            vectors = [replies.vector(answer, asked.dimensions) for answer in answers]
            return replies.embeddings(vectors, model.name, asked.encoding_format == "base64")

        return await self._infer(request, model, bodies.of_embeddings, write)

    async def _infer(
        self,
        request: _Request,
        model: Model,
        read: Callable[[bytes, int], Content],
        write: Callable[[Content, list[Answer]], bytes],
    ) -> bytes:
        """Admit a request and return its reply, unless its deadline passes or its client goes."""
        if request.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise Refusal(Cause.COMPRESSED_BODY, "send the body with no Content-Encoding")
        traffic = self._traffic_here(model)
        visit = traffic.enter(request.receive, int(request.headers.get(b"content-length", 0)))
        try:
            async with visit.timeout:
                content, costs = await self._content(traffic, visit, request.content_type, read)
                job = traffic.start(visit, content.files, costs)
                content.files.clear()  # each is freed as soon as the pipeline has done with it
                if failure := await job.done:
                    raise self._refusal_for(failure)
                answers = [job.answers[position] for position in range(len(costs))]
                if job.size <= _QUICK_VALUES:
                    return write(content, answers)
                return await _on(self._writer, write, content, answers)
        except TimeoutError:
            raise Refusal(visit.cause_of_timeout) from None
        finally:
            traffic.leave(visit)

    async def _content(
        self,
        traffic: Traffic,
        visit: Visit,
        content_type: bytes,
        read: Callable[[bytes, int], Content],
    ) -> tuple[Content, list[int]]:
        """Receive and read a request's body. Return what it asks, and the cost of each image."""
        body = await traffic.body_of(visit)
        max_images = self._limits.max_images
        if bodies.is_quick(body, content_type):
            content, costs = self._read(read, body, max_images)
        else:
            content, costs = await _on(self._parser, self._read, read, body, max_images)
        del body  # the request counts its bytes only once
        return content, costs or await _on(self._prober, self._costs.of, content.files)

    def _read(
        self, read: Callable[[bytes, int], Content], body: bytes, max_images: int
    ) -> tuple[Content, list[int] | None]:
        content = read(body, max_images)
        if not content.files:
            raise bad_request("the request has no image")
        return content, self._costs.quickly(content.files)

    def _traffic_here(self, model: Model) -> Traffic:
        loop = asyncio.get_running_loop()
        if loop not in self._traffic:
            for closed in [other for other in list(self._traffic) if other.is_closed()]:
                self._traffic.pop(closed, None)
            self._traffic[loop] = Traffic(model, self._limits)
        return self._traffic[loop]

    def _refusal_for(self, failure: Failure) -> Refusal:
        position, error = failure
        if isinstance(error, InputError) and not isinstance(error, ResourceError):
            return of_image(Cause.BAD_IMAGE, position, error.cause)
        if self._model is None:
            return Refusal(Cause.NOT_READY)
        return Refusal(*self._explained(error))

    def _explained(self, error: BaseException) -> tuple[Cause, str]:
        """Return what a client is told of an error. The details of our own go only to the log."""
        if isinstance(error, Refusal):
            return error.cause, error.message
        frames = traceback.extract_tb(error.__traceback__, limit=-1)
        place = "".join(f" at {os.path.basename(x.filename)}:{x.lineno}" for x in frames)
        text = cause_of(Exception(self._key.hidden_in(str(error))))
        _log.error("a request failed%s: %s: %s", place, type(error).__name__, text)
        lacks_memory = isinstance(error, Exception) and is_out_of_memory(error)
        if lacks_memory or isinstance(error, ResourceError):
            return Cause.OUT_OF_MEMORY, Cause.OUT_OF_MEMORY.meaning
        return Cause.INTERNAL_ERROR, "the model failed on this request; the server's log says why"

    def _error_headers(self, cause: Cause, path: str) -> list[tuple[bytes, bytes]]:
        if cause.status in (429, 503):
            traffic = self._traffic.get(asyncio.get_running_loop())
            return [(b"retry-after", b"%d" % (traffic.retry_after if traffic else 1))]
        if cause is Cause.UNAUTHORIZED:
            scheme = b"Basic" if path in _PAGES else b"Bearer"
            return [(b"www-authenticate", scheme + b' realm="vispipe"')]
        if cause is Cause.WRONG_METHOD:
            return [(b"allow", ", ".join(self._routes[path].methods).encode())]
        return [(b"connection", b"close")] if cause is Cause.SLOW_BODY else []


def give_model(app: App, model: Model) -> None:
    """Let an app begin to answer. This is no method, since users hold the app."""
    app._serve(model)


def own_metrics(app: App) -> metrics.Families:
    model = app._model
    return app._metrics.collect(model.pipeline if model else None)


def share(app: App, workers: int, all_metrics: Callable[[], metrics.Families]) -> None:
    """Make an app one of so many workers, before it is given its model."""
    app._limits = app._limits.of_one(workers)
    app._all_metrics = all_metrics


def _on(threads: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> Awaitable[T]:
    return asyncio.get_running_loop().run_in_executor(threads, function, *args)


def _error_body(path: str, cause: Cause, message: str) -> bytes:
    if not path.startswith("/v1/"):
        return to_json({"error": message})
    kind = "server_error" if cause.status >= 500 else "invalid_request_error"
    parameter = "input" if message.startswith("image ") else None
    return to_json({"error": ErrorDetail(message, kind, parameter, cause.code)})


async def _decline(scope: Message, receive: Receive, send: Send) -> None:
    """Answer what is not HTTP. A lifespan has nothing to do, as a mounted app is told of none."""
    if scope["type"] == "lifespan":
        for _ in ("startup", "shutdown"):
            await send({"type": f"{(await receive())['type']}.complete"})
    else:
        await send({"type": "websocket.close"})

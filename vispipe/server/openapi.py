"""The OpenAPI description, from the types that read the bodies and write the replies."""

from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import msgspec

from vispipe.server.bodies import EmbeddingsBody, PredictBody
from vispipe.server.limits import Limits
from vispipe.server.model import Model
from vispipe.server.refusals import Cause
from vispipe.server.replies import Embeddings, ErrorDetail, Models

_OF_NO_ROUTE = (Cause.NOT_FOUND, Cause.WRONG_METHOD, Cause.CLIENT_GONE)
_FILE = {"type": "string", "format": "binary"}


def page() -> bytes:
    """The address is relative, so that it holds wherever the app is mounted."""
    from fastapi.openapi.docs import get_swagger_ui_html  # this takes half a second

    return bytes(get_swagger_ui_html(openapi_url="openapi.json", title="vispipe").body)


def description(model: Model, limits: Limits, has_key: bool, root: str) -> dict[str, Any]:
    form = model.form
    types = (PredictBody, form.parameters, form.reply_type, EmbeddingsBody, Embeddings, Models)
    schemas, components = msgspec.json.schema_components(
        (*types, ErrorDetail), ref_template="#/components/schemas/{name}"
    )
    body, parameters, reply, embeddings_body, embeddings, models, detail = schemas
    components["PredictBody"]["properties"]["parameters"] = parameters
    components["PredictBody"]["examples"] = [{"inputs": "data:image/jpeg;base64,..."}]
    components["EmbeddingsBody"]["examples"] = [{"input": ["data:image/jpeg;base64,..."]}]
    fields = components[form.parameters.__name__]["properties"]
    replies = {"type": "array", "items": reply}
    causes = [x for x in Cause if x not in _OF_NO_ROUTE and (has_key or x.status != 401)]
    upload = _object(file={"type": "array", "items": _FILE})
    paths = {
        "/predict": {
            "post": {
                "summary": "Run the model on one image, or on several",
                "parameters": [{"name": x, "in": "query", "schema": fields[x]} for x in fields],
                "requestBody": _body(
                    {
                        "multipart/form-data": upload,
                        "application/octet-stream": _FILE,
                        "application/json": body,
                    }
                ),
                "responses": _responses(
                    replies if form.is_always_listed else {"anyOf": [reply, replies]},
                    causes,
                    {"type": "string"},
                ),
            }
        },
        "/v1/embeddings": {
            "post": {
                "summary": "Embed images, in OpenAI's form",
                "requestBody": _body({"application/json": embeddings_body}),
                "responses": _responses(embeddings, causes, detail),
            }
        },
        "/v1/models": {"get": {"summary": "Name the model", "responses": _responses(models)}},
        "/health": {
            "get": {
                "summary": "Say whether the model is warm",
                "security": [],
                "responses": _responses(
                    _object(status={"const": "ok"}), [Cause.NOT_READY], {"type": "string"}
                ),
            }
        },
        "/metrics": {
            "get": {
                "summary": "Give metrics for Prometheus",
                "responses": {"200": _content("The metrics.", {"text/plain": {"type": "string"}})},
            }
        },
    }
    if not model.embeds:
        del paths["/v1/embeddings"]
    stated_limits = (
        f"A body may have {limits.max_body_bytes:,} bytes and {limits.max_images:,} images, each "
        f"of {min(limits.max_pixels, model.plan.config.input.max_pixels):,} pixels. "
        f"A request ends after {limits.timeout:g} seconds."
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": model.name, "version": version("vispipe"), "description": stated_limits},
        "servers": [{"url": root or "/"}],
        "paths": paths,
        "security": [{"key": []}] if has_key else [],
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}} if has_key else {},
        },
    }


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _content(meaning: str, schemas: dict[str, Any]) -> dict[str, Any]:
    return {"description": meaning, "content": {x: {"schema": schemas[x]} for x in schemas}}


def _body(schemas: dict[str, Any]) -> dict[str, Any]:
    return _content("The images.", schemas) | {"required": True}


def _responses(reply: Any, causes: Iterable[Cause] = (), error: Any = None) -> dict[str, Any]:
    meanings = defaultdict(list)
    for cause in causes:
        meanings[str(cause.status)].append(cause.meaning)
    return {"200": _content("The answer.", {"application/json": reply})} | {
        status: _content(" ".join(texts), {"application/json": _object(error=error)})
        for status, texts in meanings.items()
    }

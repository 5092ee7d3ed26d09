"""`vispipe.asgi_app`: the app of `vispipe serve`, for a server of the user's own."""

from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from vispipe.base.errors import ConfigError, unknown
from vispipe.models.origins import ORIGINS
from vispipe.pipeline import Pipeline
from vispipe.server.limits import Limits

if TYPE_CHECKING:
    from vispipe.server.app import App

_LIBRARIES = ("fastapi", "orjson", "prometheus_client", "pybase64", "python_multipart")


def asgi_app(model: Pipeline, **limits: Any) -> "App":
    """Return an ASGI app that serves a pipeline from `load` or `then`, once that is warm.

    It runs a pipeline of its own with the same functions, which the app's `close` closes.
    `limits` are those of `vispipe serve`. If VISPIPE_API_KEY is set, clients must send that key.
    """
    if not isinstance(model, Pipeline):
        raise ConfigError(f"asgi_app takes a Pipeline, not {type(model).__name__}")
    for name in limits.keys() - asdict(Limits()):
        raise unknown("keyword", name, asdict(Limits()))
    require_extra()
    from vispipe.server.app import App, give_model
    from vispipe.server.model import Model

    app = App(Limits(**limits))
    give_model(app, Model(model, ORIGINS.get(model)))
    return app


def require_extra(*more_libraries: str) -> None:
    for name in (*_LIBRARIES, *more_libraries):
        if find_spec(name) is None:
            raise ConfigError(f"the server needs {name}; install vispipe's extra [serve]")

"""`vispipe serve`."""

import logging
import os
import signal
from functools import partial
from typing import Annotated, Any

import typer

from vispipe.cli import terminal
from vispipe.cli.options.common import Device, Threads
from vispipe.cli.options.model import (
    ModelDType,
    ModelName,
    Preprocessing,
    Revision,
    TaskName,
    Threshold,
)


def _count(meaning: str) -> Any:
    return typer.Option(min=1, metavar="N", help=meaning)


def _seconds(meaning: str) -> Any:
    return typer.Option(min=0, metavar="SECONDS", help=meaning)


def serve(
    model: ModelName,
    task: TaskName = None,
    config: Preprocessing = None,
    host: Annotated[
        str, typer.Option(help="Any but loopback needs a key in VISPIPE_API_KEY, or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Listen on any address without a key.")
    ] = False,
    device: Device = "auto",
    dtype: ModelDType = None,
    threshold: Threshold = None,
    revision: Revision = None,
    threads: Threads = None,
    workers: Annotated[
        int | None, _count("Processes, each with the model: up to 3 for a small one on a GPU.")
    ] = None,
    max_batch_size: Annotated[int | None, _count("Images in a call of the model.")] = None,
    max_body_bytes: Annotated[int | None, _count("Bytes in a request: 256 MiB.")] = None,
    max_images: Annotated[int | None, _count("Images in a request: 256.")] = None,
    max_pixels: Annotated[int | None, _count("Pixels in an image: 210 million.")] = None,
    max_queue: Annotated[int | None, _count("Requests that wait: 1,024.")] = None,
    max_queue_bytes: Annotated[int | None, _count("Bytes of all requests: 1 GiB.")] = None,
    max_decoding_pixels: Annotated[
        int | None, _count("Pixels of all the images being decoded: 268 million.")
    ] = None,
    max_delay: Annotated[
        float | None, _seconds("The expected wait beyond which requests are refused: 2.")
    ] = None,
    timeout: Annotated[float | None, _seconds("A request's deadline: 60.")] = None,
) -> None:
    """Serve a model over HTTP, in the forms of OpenAI and Hugging Face."""
    # Until the model is warm nothing has been accepted, and an exception could break an import.
    stops = signal.SIGINT, signal.SIGTERM
    handlers = {number: signal.signal(number, lambda *_: os._exit(0)) for number in stops}
    try:
        from vispipe.models.spec import ModelSpec
        from vispipe.server.limits import Limits
        from vispipe.server.mounting import require_extra

        require_extra("uvicorn", "httptools")
        from vispipe.server.process import command

        given: dict[str, Any] = {
            "max_body_bytes": max_body_bytes,
            "max_images": max_images,
            "max_pixels": max_pixels,
            "max_queue": max_queue,
            "max_queue_bytes": max_queue_bytes,
            "max_decoding_pixels": max_decoding_pixels,
            "max_delay": max_delay,
            "timeout": timeout,
        }
        limits = Limits(**{name: value for name, value in given.items() if value is not None})
        spec = ModelSpec(model, task, config, dtype, threshold, revision)
        pipeline_limits = {"threads": threads, "max_batch_size": max_batch_size}
        with command.listener_on(*command.address_of(host, port, no_auth)) as listener:
            open_it = partial(_opened, os.getpid(), spec, device, pipeline_limits)
            command.serve(listener, limits, open_it, workers)
    except BaseException:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        raise


def _opened(first_worker: int, *arguments: Any) -> Any:
    """Open the model in a worker. A further one would only repeat the first one's notes."""
    from vispipe.server.process import command

    if os.getpid() != first_worker:
        terminal.take_over(logging.WARNING)
    return command.opened(*arguments)

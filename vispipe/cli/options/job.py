"""The options of every command that runs a job."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vispipe.backends.limits import Limits
from vispipe.base.errors import ConfigError, quoted
from vispipe.cli.options.common import ColumnName, Device, Json, Threads, non_empty_path
from vispipe.sources.documents import DPI
from vispipe.sources.remote.client import TIMEOUT, Client, parse_headers
from vispipe.sources.remote.retries import RETRIES

if TYPE_CHECKING:
    from vispipe.jobs.journal import Mode
    from vispipe.sources.reading import Request


def _folder_or_url(location: str) -> str:
    from vispipe.sources.remote import urls  # --help need not wait for it

    non_empty_path(urls.localized(location))
    return location  # a Path would merge the slashes of a URL


OutputFolder = Annotated[
    str,
    typer.Option(
        "--output", "-o", parser=_folder_or_url, metavar="DIR", help="The folder or URL to write."
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT...",
        help="Files, folders, patterns, PDFs, archives, tables, URLs, or - for a list on stdin.",
    ),
]
Lists = Annotated[
    list[str] | None,
    typer.Option("--files-from", metavar="FILE", help="A list of inputs, one on each line."),
]
Dpi = Annotated[float, typer.Option(help="The resolution at which PDFs are rendered.")]
Step = Annotated[
    int | None, typer.Option(metavar="N", help="Take every Nth frame of videos, as images.")
]
Fps = Annotated[
    float | None, typer.Option(help="Take so many frames of each second of videos, as images.")
]
JobBatchSize = Annotated[
    int | None,
    typer.Option(min=1, help="Inputs in a batch: 64, 4 clips, or as the resumed job had."),
]


class OnError(StrEnum):
    SKIP = "skip"
    STOP = "stop"


@dataclass
class JobOptions:
    """Which inputs a job has, where it writes, and how it runs. Each field is an option."""

    output: OutputFolder
    inputs: Inputs = None
    files_from: Lists = None
    column: ColumnName = None
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="Columns, extensions or folder, to store too."),
    ] = None
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Do only part I of N, counted from 0.")
    ] = None
    dpi: Dpi = DPI
    step: Step = None
    fps: Fps = None
    device: Device = "auto"
    batch_size: JobBatchSize = None
    on_error: Annotated[OnError, typer.Option(help="What a bad input does.")] = OnError.SKIP
    downloads: Annotated[
        int | None, typer.Option(min=1, help="URLs to fetch at once: 32, or 8 over SFTP.")
    ] = None
    timeout: Annotated[
        float, typer.Option(help="Seconds for which a web or SFTP server may be silent.")
    ] = TIMEOUT
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="'NAME: VALUE'", help="An HTTP header to send with each input's URL."),
    ] = field(default=None, repr=False)
    retries: Annotated[
        int, typer.Option(min=0, help="More tries after a failure of the network or the machine.")
    ] = RETRIES
    skip_unavailable: Annotated[
        bool,
        typer.Option("--skip-unavailable", help="If they fail too, record the input as failed."),
    ] = False
    resume: Annotated[bool, typer.Option("--resume", help="Finish an earlier job.")] = False
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier job.")] = False
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Try a finished job's failed inputs again.")
    ] = False
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Ray cluster's address, auto or local.")
    ] = None
    max_scratch_bytes: Annotated[
        int, typer.Option(min=1, help="GPU memory for decoding and resizing.")
    ] = Limits.max_scratch_bytes
    threads: Threads = None
    as_json: Json = False

    def __post_init__(self) -> None:
        if self.overwrite and (self.resume or self.retry_failed):
            flag = "--resume" if self.resume else "--retry-failed"
            raise ConfigError(f"give {flag} or --overwrite, not both")
        if not self.inputs and not self.files_from:
            raise ConfigError("no input files: give an INPUT or --files-from")

    @property
    def mode(self) -> "Mode":
        if self.retry_failed:
            return "retry"
        if self.resume:
            return "resume"
        return "overwrite" if self.overwrite else "new"

    @property
    def has_frames(self) -> bool:
        return self.step is not None or self.fps is not None

    @property
    def limits(self) -> dict[str, Any]:
        """The keywords for each worker's Pipeline."""
        return {"max_scratch_bytes": self.max_scratch_bytes, "threads": self.threads}

    def request(self) -> "Request":
        from vispipe.sources.reading import Request
        from vispipe.sources.selection import TIME
        from vispipe.sources.sharding import Shard

        shard = None
        if self.shard is not None:
            if not (match := re.fullmatch(r"(\d{1,18}) */ *(\d{1,18})", self.shard.strip())):
                raise ConfigError(f"--shard takes I/N, such as 0/8, not {quoted(self.shard)}")
            shard = Shard.of(map(int, match.groups()))
        names = (name.strip() for text in self.keep or () for name in text.split(","))
        keep = tuple(dict.fromkeys(filter(None, [*names, TIME if self.has_frames else None])))
        client = Client(self.downloads, self.timeout, parse_headers(self.header or ()))
        request = Request(self.inputs or (), self.files_from or (), self.column, keep, shard)
        return request._replace(client=client, dpi=self.dpi, step=self.step, fps=self.fps)


def with_job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of JobOptions in the place of a command's parameter `job`."""
    shared = inspect.signature(JobOptions).parameters.values()
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for declared in inspect.signature(command).parameters.values()
        for parameter in (shared if declared.name == "job" else [declared])
    ]

    @functools.wraps(command)
    def expanded(**arguments: Any) -> None:
        job = JobOptions(**{key.name: arguments.pop(key.name) for key in fields(JobOptions)})
        command(job=job, **arguments)

    vars(expanded)["__signature__"] = inspect.Signature(parameters)
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded

"""What the `vispipe_golden` fixture does, apart from pytest."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from vispipe.base import dtypes, resources
from vispipe.base.errors import ConfigError
from vispipe.config.reader import ConfigSource
from vispipe.golden import index, locations, report, store
from vispipe.golden.check import CheckResult
from vispipe.golden.compare import Tolerance
from vispipe.golden.index import INDEX, Origin
from vispipe.golden.subject import Subject
from vispipe.inputs.items import PATHS
from vispipe.pipeline import Pipeline, plan_of

PathLike = str | os.PathLike[str]


@dataclass
class Golden:
    """The fixture of one test. A call checks a golden set or, with `update`, records it."""

    root: Path
    test_file: Path
    test_name: str
    update: bool
    fail: Callable[[str], NoReturn]
    calls: int = 0

    def __call__(
        self,
        config: ConfigSource | Pipeline,
        inputs: PathLike | Iterable[PathLike] | Mapping[str, Any],
        folder: PathLike | None = None,
        *,
        device: str = "auto",
        dtype: Any = None,
        ulps: int | None = None,
        atol: float | None = None,
        digests_only: bool = False,
        only: Collection[str] | None = None,
    ) -> None:
        self.calls += 1
        tolerance = Tolerance(ulps, atol)
        set_folder = Path(folder or self._default_folder())
        if isinstance(config, Pipeline) and (device != "auto" or dtype is not None):
            raise ConfigError("a Pipeline has its own device and dtype")
        opened = (
            nullcontext(config) if isinstance(config, Pipeline) else Pipeline(config, device, dtype)
        )
        with opened as pipe:
            subject, given = self._subject(pipe, inputs)
            if self.update and only is None:
                records_dtype = dtype is not None or pipe is config
                origin = self._origin(set_folder, subject, given, records_dtype)
                store.record(set_folder, subject, origin, digests_only)
            elif not (set_folder / INDEX).exists():
                self.fail(f"no golden set in {set_folder}; record it with pytest --vispipe-update")
            else:
                only = [only] if isinstance(only, str) else only
                self._announce(
                    CheckResult(
                        set_folder, index.read(set_folder / INDEX), subject, tolerance, only
                    )
                )

    def _default_folder(self) -> Path:
        name = self.test_name
        if self.calls > 1:
            name += f"-{self.calls}"
        if not re.fullmatch("[a-z0-9_-]{1,64}", name):
            name = store.safe_name(name)
        return self.test_file.parent / "goldens" / self.test_file.stem / name

    def _subject(self, pipe: Pipeline, inputs: Any) -> tuple[Subject, locations.InputPaths | None]:
        if isinstance(inputs, Mapping):
            return Subject(pipe, {locations.normal_name(k): v for k, v in inputs.items()}), None
        is_several = isinstance(inputs, Iterable) and not isinstance(inputs, str)
        paths = list(inputs) if is_several else [inputs]
        if not all(isinstance(path, PATHS) for path in paths):
            raise ConfigError("inputs in memory need names: give a mapping from names to them")
        given = locations.InputPaths.of([os.fspath(path) for path in paths])
        files = given.files(plan_of(pipe).config.input.file_kind, may_be_gone=not self.update)
        return Subject(pipe, files), given

    def _origin(
        self,
        folder: Path,
        subject: Subject,
        given: locations.InputPaths | None,
        records_dtype: bool,
    ) -> Origin:
        """Return the origin, less the paths outside the project, which would differ on each run."""
        config = subject.plan.config
        is_file = config.name.endswith(".toml") and self._is_inside(config.name)
        return locations.origin_of(
            folder,
            config.name if is_file or config.name.lower() in resources.presets() else None,
            dtypes.NAMES[dtypes.parse(config.output.dtype)] if records_dtype else None,
            given if given and self._is_inside(given.base) else None,
        )

    def _is_inside(self, path: str) -> bool:
        return Path(os.path.abspath(path)).is_relative_to(self.root)

    def _announce(self, outcome: CheckResult) -> None:
        test = f"{os.path.relpath(self.test_file, self.root)} {self.test_name}"
        if self.calls > 1:
            test += f" {self.calls}"
        page = report.default_path(self.root, test)
        if outcome.passed:
            report.discard(page)
            print(*outcome.lines(), sep="\n")
            return
        advice = "If the change is intended, run pytest --vispipe-update"
        self.fail("\n".join([*outcome.lines(), report.write(page, outcome), advice]))

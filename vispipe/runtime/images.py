"""A batch's images once they are loaded, and the rows that they give the program."""

from collections.abc import Callable, Sequence

import numpy as np

from vispipe.backends.interface import Rows, Run
from vispipe.base.dtypes import Array
from vispipe.base.errors import InputError
from vispipe.base.table import Table, Wanted
from vispipe.base.threads import Workers
from vispipe.base.timings import Timings
from vispipe.decode.probe import probe
from vispipe.geometry.arrangement import Arrangement
from vispipe.plan.excerpts import Excerpts
from vispipe.plan.framing import Sheets
from vispipe.plan.plan import Plan
from vispipe.runtime.call import Form, Source


class Images:
    """Takes images through the first three steps: probe, plan and pixels."""

    def __init__(self, plan: Plan, run: Run, workers: Workers, timings: Timings) -> None:
        self._plan, self._framing, self._run = plan, plan.framing, run
        self.table = probe(run.contents, plan.config.input, workers, timings)

    def load(self, max_cpu_pixels: float) -> None:
        self.table.replan = self._planner()
        self.table.replan(self.table, slice(None))
        self._run.pixels(self.table, max_cpu_pixels)

    @property
    def errors(self) -> dict[int, InputError]:
        return self.table.errors

    def forms(self, places: list[int]) -> Sequence[Form]:
        if self._framing.mixes_sizes:
            return []
        if size := self._framing.size:
            return [(self._framing.dtype, (*size, 3))] * len(places)
        return [(self._framing.dtype, (*size, 3)) for size in self._sheet_sizes(places)]

    def misfits(self, places: list[int], anew: bool) -> dict[int, InputError]:
        if not self._framing.depends_on_batch:
            return {}
        found = self._framing.misfits(self.table.sheet_size[places], anew)
        return {places[index]: error for index, error in found.items()}

    def arrange(self, places: list[int]) -> Arrangement:
        table = self.table
        rows = slice(None) if len(places) == len(table.cells) else np.array(places, int)
        return self._framing.arrange(table.size[rows], table.sheet_size[rows], table.pieces[rows])

    def source(
        self, places: list[int], positions: list[int], batch: Arrangement, branch: str | None = None
    ) -> Source:
        framing, sheets = self._framing, self._sheets(places)
        own = batch.branches[branch] if branch else batch
        if framing.is_direct:
            rows = framing.rows(sheets, own)
        else:
            rows = framing.derived_rows(sheets, own, branch)
        form = (framing.branches[branch] if branch else framing).dtype, (*own.size, 3)
        return Source(rows, form, positions, batch.by_input(own.edges(of_images=True)), own)

    def _planner(self) -> Callable[[Table, slice], None]:
        return self._plan.planner.fill

    def _sheet_sizes(self, places: list[int]) -> list[list[int]]:
        return list(self.table.sheet_size[places].tolist())

    def _sheets(self, places: list[int]) -> Sheets[Rows]:
        return self._run.sheets(places)


class Excerpted(Images):
    """Images that each give any number of excerpts, which the framing takes for images."""

    def __init__(
        self, plan: Plan, run: Run, workers: Workers, timings: Timings, wanted: Sequence[Wanted]
    ) -> None:
        super().__init__(plan, run, workers, timings)
        self._excerpts = Excerpts(plan.planner, self.table, wanted)

    def misfits(self, places: list[int], anew: bool) -> dict[int, InputError]:
        if not self._framing.depends_on_batch:
            return {}
        rows, owners, _ = self._rows(places)
        found = self._framing.misfits(self._excerpts.table.sheet_size[rows], anew)
        return {places[owners[index]]: error for index, error in found.items()}

    def arrange(self, places: list[int]) -> Arrangement:
        (rows, _, starts), table = self._rows(places), self._excerpts.table
        batch = self._framing.arrange(table.size[rows], table.sheet_size[rows], table.pieces[rows])
        return batch._replace(excerpts=starts.tolist(), origins=self._excerpts.matrices[rows])

    def _planner(self) -> Callable[[Table, slice], None]:
        return self._excerpts.fill

    def _sheet_sizes(self, places: list[int]) -> list[list[int]]:
        rows, _, starts = self._rows(places)
        # An input with no excerpt fits anywhere, so it takes a neighbour's size.
        firsts = rows[np.minimum(starts[:-1], len(rows) - 1)] if len(rows) else rows
        return list(self._excerpts.table.sheet_size[firsts].tolist())

    def _sheets(self, places: list[int]) -> Sheets[Rows]:
        rows, owners, starts = self._rows(places)
        counts = self._excerpts.table.sheets[rows]
        images, firsts = owners.repeat(counts), np.append(0, counts.cumsum())[starts]
        picks = np.stack([images, np.arange(len(images)) - firsts[images]], 1)
        return self._run.sheets(places).regrouped(picks, counts)

    def _rows(self, places: list[int]) -> tuple[Array, Array, Array]:
        """Return some inputs' excerpts, whose each one is, and where each input's start."""
        edges, chosen = np.array(self._excerpts.starts), np.array(places, int)
        counts = edges[chosen + 1] - edges[chosen]
        owners, starts = np.repeat(np.arange(len(chosen)), counts), np.append(0, counts.cumsum())
        return np.arange(len(owners)) + (edges[chosen] - starts[:-1])[owners], owners, starts

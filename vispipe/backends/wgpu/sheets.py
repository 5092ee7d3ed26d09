"""Makes the rows of a batch from sheets on the adapter."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from vispipe.backends.cpu.sheets import HostSheets, regroup
from vispipe.backends.wgpu.execute import copied
from vispipe.backends.wgpu.resize import Resizer
from vispipe.backends.wgpu.runner import Declined
from vispipe.backends.wgpu.tensors import Stack, Strided
from vispipe.base.dtypes import Array
from vispipe.base.threads import Workers
from vispipe.geometry import records
from vispipe.geometry.arrangement import Arrangement
from vispipe.geometry.views import Pair, View


class AdapterSheets(NamedTuple):
    """The `Sheets` of wgpu."""

    images: Sequence[Sequence[Strided]]
    resizer: Resizer
    workers: Workers

    def regrouped(self, picks: Array, counts: Array) -> "AdapterSheets":
        return self._replace(images=regroup(self.images, picks, counts))

    def interpolated(self, views: Sequence[Sequence[View]], levels: Array) -> "AdapterSheets":
        runner, timings, _ = resizer = self.resizer._replace(name="resize in floats")

        def make(sheet: Strided, view: View) -> Strided:
            try:
                return resizer.interpolated(sheet, view, levels)
            except Declined:
                host = HostSheets([[runner.fetch(sheet, timings)]], self.workers, timings)
                return Strided.of(host.interpolated([[view]], levels).images[0][0])

        images = self.workers.map(
            lambda i: list(map(make, self.images[i], views[i])), range(len(views))
        )
        return self._replace(images=images)

    def whole(self, batch: Arrangement) -> Stack:
        return Stack([sheets[0].as_row() for sheets in self.images])

    def padded(self, batch: Arrangement) -> Stack:
        assert batch.corners is not None
        resizer, corners = self.resizer._replace(name="pad"), batch.corners.tolist()

        def pad(image: int) -> Strided:
            sheet, (top, left) = self.images[image][0], corners[image]
            view = View.whole(sheet.shape[0], sheet.shape[1]).window(-top, -left, *batch.size)
            _held, address, count = records.pack([view], 1)
            return resizer.sheets(sheet, address, count)[0].as_row()

        return Stack(self.workers.map(pad, range(len(self.images))))

    def windows(self, corners: Array, size: Pair) -> Stack:
        tiles = (
            self.images[image][sheet].cut(slice(top, top + size[0]), slice(left, left + size[1]))
            for image, sheet, top, left in corners.tolist()
        )
        return Stack([tile.as_row() for tile in tiles])

    def patches(self, batch: Arrangement, group: int) -> Stack:
        (size, _), edges = batch.size, list(itertools.pairwise(batch.edges()))
        runner, timings, _ = self.resizer

        def cut(image: int) -> list[Strided]:
            sheet, (start, stop) = self.images[image][0], edges[image]
            (height, width, _), (down, across, deep) = sheet.shape, sheet.strides
            steps = [step * n for n in (size * group, size, 1) for step in (down, across)]
            shape = height // (size * group), width // (size * group), group, group, size, size, 3
            squares = sheet._replace(shape=shape, strides=(*steps, deep))
            count = height * width // size**2
            own = copied(runner, squares, timings, "patches").reshaped((count, size, size, 3))
            filling = own._replace(shape=(stop - start - count, size, size, 3), strides=(0,) * 4)
            return [own, filling]

        return Stack([*itertools.chain(*self.workers.map(cut, range(len(self.images))))])

    def tubes(self, batch: Arrangement, group: int, depth: int) -> Stack:
        # Each frame has a buffer of its own and a row must lie in one, so the host joins them.
        runner, timings, _ = self.resizer
        frames = self.workers.map(lambda own: [runner.fetch(own[0], timings)], self.images)
        joined = HostSheets(frames, self.workers, timings).tubes(batch, group, depth)
        return Stack([Strided.of(joined.copy())])

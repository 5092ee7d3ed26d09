"""The type and the number of bands of an image whose samples are kept, and the limits on those."""

from typing import NamedTuple

from vispipe.base.dtypes import NAMES, TYPES, DType

# These are in the order of `SampleType` in kernels/samples/pass.cuh.
SAMPLE_TYPES = tuple(TYPES[name] for name in ("u8", "u16", "i16", "f32"))
MAX_BANDS = 4096
# Of one input: as it is decoded, between passes, and once resized. A Sentinel-2 tile has 3.1 GB.
MAX_SAMPLE_BYTES = 1 << 32
MAX_ROW_BYTES = 1 << 34  # in all its output rows, which may overlap or be padded


class PixelFormat(NamedTuple):
    dtype: DType
    bands: int

    @property
    def size(self) -> int:
        """The bytes of one pixel."""
        return self.dtype.itemsize * self.bands

    def __str__(self) -> str:
        return f"{self.bands:,} band{'s' if self.bands != 1 else ''} of {NAMES[self.dtype]}"

"""A PIL image whose file is decoded on vispipe's threads, and only if its pixels are wanted."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from vispipe.base.dtypes import Array
from vispipe.base.threads import Workers
from vispipe.inputs import orientation

# It gives u8 [height, width, 3], or else a PIL image that takes the lazy one's place.
Decode = Callable[[], Array | Image.Image]
_workers = cache(Workers)
# What undoes each EXIF orientation.
_UNDOING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


class LazyImage(Image.Image):
    """An RGB image of which only the size and the metadata are known at first.

    A pipeline and NumPy read its decoded array. Any other use turns it into an ordinary
    `Image.Image`, so an instance of this class has never had its pixels edited.
    """

    def __init__(self, size: tuple[int, int], info: dict[Any, Any], decode: Decode) -> None:
        super().__init__()
        self._mode = "RGB"
        self._size = size
        self.info = info
        self._decode = decode
        self._decoding: Future[Array | Image.Image] | None = None

    @property
    def decoding(self) -> Future[Array | Image.Image] | None:
        """The decoding, if it has been started."""
        return self._decoding

    def start(self) -> Future[Array | Image.Image]:
        """Have a thread decode the file, unless one has been told to already."""
        if self._decoding is None:
            self._decoding = _workers().submit(self._decode)
        return self._decoding

    def pixels(self) -> Array | None:
        """Wait for u8 [height, width, 3], or raise the decoder's error.

        If the decoder gave a PIL image, this one has become that, and the result is None.
        """
        decoded = self.start().result()
        if not isinstance(decoded, Image.Image):
            return decoded
        self._become(decoded)
        return None

    def _become(self, image: Image.Image) -> None:
        self.__class__ = type(image)  # type: ignore[assignment]
        self.__dict__ = vars(image)

    def _become_ordinary(self) -> None:
        if (pixels := self.pixels()) is not None:
            image = _as_image(pixels)
            image.info = self.info
            image._exif = self._exif
            self._become(image)

    @property
    def size(self) -> tuple[int, int]:
        # Only decoding shows that a new file is damaged, which may leave it unturned.
        if self._decoding is not None:
            self.pixels()
        return self._size

    @property
    def im(self) -> Any:
        self._become_ordinary()
        return self.im

    @im.setter
    def im(self, core: Any) -> None:
        self._become_ordinary()
        self.im = core

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if (pixels := self.pixels()) is None:
            return self.__array_interface__
        if pixels.strides[1:] != (3, 1):
            return _as_image(pixels).__array_interface__
        data = np.ascontiguousarray(pixels).tobytes()
        return {"version": 3, "shape": pixels.shape, "typestr": "|u1", "data": data}

    def load(self) -> Any:
        self._become_ordinary()
        return self.load()

    def close(self) -> None:
        self._become_ordinary()
        self.close()

    def __eq__(self, other: object) -> bool:
        for image in (self, other):
            if isinstance(image, LazyImage):
                image.load()
        return self == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._become_ordinary()
        return self.__reduce_ex__(protocol)


def _as_image(pixels: Array) -> Image.Image:
    """Return an image of u8 [height, width, 3], which may be a turned view or a grey one.

    NumPy copies those views several times slower than Pillow turns and converts them.
    """
    for turn, undoing in _UNDOING.items():
        stored = orientation.upright(pixels, turn)
        if stored.strides[0] > stored.strides[1] > 0:
            return _as_image(stored).transpose(undoing)
    if pixels.strides[2] == 0:
        return Image.fromarray(np.ascontiguousarray(pixels[..., 0])).convert("RGB")
    return Image.fromarray(np.ascontiguousarray(pixels))

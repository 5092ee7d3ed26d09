"""The media connector that gives vLLM lazy images, and the hooks that keep them lazy.

It inherits all that fetches, so vLLM's rules on URLs, domains and local paths are unchanged.
"""

import asyncio
import copy
import functools
import io
import logging
import os
import weakref
from dataclasses import dataclass
from typing import Any

from PIL import Image
from vllm import envs
from vllm.multimodal import parse
from vllm.multimodal.image import normalize_image, open_image
from vllm.multimodal.media import (
    MEDIA_CONNECTOR_REGISTRY,
    ImageMediaIO,
    MediaConnector,
    MediaWithBytes,
)
from vllm.multimodal.processing.processor import BaseMultiModalProcessor

from vispipe.integrations.vllm.lazy_images import LazyImage
from vispipe.integrations.vllm.loading import Key, Loaded, Loader, Reference

_NAME = "vispipe"
_loader = Loader()


@dataclass
class _Media(MediaWithBytes):  # type: ignore[misc]
    """An image beside its file. vLLM hashes it as it hashes its own."""

    key: Key | None = None


class _ImageIO(ImageMediaIO):  # type: ignore[misc]
    def load_bytes(self, data: bytes) -> Any:
        if (opened := self._opened(data)) is None:
            return super().load_bytes(data)
        if self.decoded_budget is not None:
            self.decoded_budget.charge(opened.width * opened.height * 4)
        reference = Reference(
            self._load_uncharged,
            normalize_image,
            self._convert_image_mode,
            self.rgba_background_color,
        )
        image, is_converted, key = _loader.load(data, opened, reference)
        return _Media(image, data, self._io_config(is_converted), key)

    def _opened(self, data: bytes) -> Any:
        """Open a file. None leaves it to vLLM, which refuses it or makes no RGB PIL image of it."""
        if self.image_mode != "RGB" or self.image_backend != "pil":
            return None
        self._validate_encoded_size(len(data))
        try:
            opened = open_image(io.BytesIO(data))
        except Exception:  # vLLM meets the same error, and words it
            return None
        is_too_large = 0 < envs.VLLM_MAX_IMAGE_PIXELS < opened.width * opened.height
        return None if is_too_large else opened

    def _load_uncharged(self, data: bytes) -> tuple[Image.Image, bool]:
        """Run vLLM's loader on a file that the request's budget has been charged for."""
        uncharged = copy.copy(self)
        uncharged.decoded_budget = None
        media = ImageMediaIO.load_bytes(uncharged, data)
        return media.media, media.io_config is not None


class _Connector(MediaConnector):  # type: ignore[misc]
    def _image_io(self, image_mode: str | None = "RGB") -> Any:
        _announce()
        options = {"image_mode": image_mode} | self.media_io_kwargs.get("image", {})
        return _ImageIO(**options, decoded_budget=self.decoded_budget)

    async def fetch_image_async(self, *arguments: Any, **keywords: Any) -> Any:
        media = await super().fetch_image_async(*arguments, **keywords)
        # A slow or damaged file must not hold up the thread that all requests' processors share.
        if isinstance(media.media, LazyImage) and media.media.decoding is not None:
            await asyncio.wrap_future(media.media.decoding)
        return media


@functools.cache
def _announce() -> None:
    """Log this at the first use, since plugins are loaded before vLLM sets its logging up."""
    logging.getLogger("vllm.vispipe").info("vispipe decodes images, unless they are cached")


def install() -> None:
    """Make this vLLM's connector, unless the user has named another."""
    if os.environ.setdefault("VLLM_MEDIA_CONNECTOR", _NAME) != _NAME:
        return
    MEDIA_CONNECTOR_REGISTRY.register(_NAME)(_Connector)
    normalize = parse._normalize_image_item
    find_missing = BaseMultiModalProcessor._get_cache_missing_items

    @functools.wraps(normalize)
    def normalize_unless_lazy(item: Any) -> Any:
        # A lazy image is upright RGB already, and vLLM would load and copy it to make sure.
        is_array = isinstance(item, LazyImage) and item.pixels() is not None
        return item if is_array else normalize(item)

    @functools.wraps(find_missing)
    def record_and_find_missing(self: Any, cache: Any, mm_data_items: Any, mm_hashes: Any) -> Any:
        if isinstance(items := mm_data_items.get("image"), parse.ImageProcessorItems):
            _record(items.data, mm_hashes["image"], cache)
        return find_missing(self, cache, mm_data_items, mm_hashes)

    parse._normalize_image_item = normalize_unless_lazy
    BaseMultiModalProcessor._get_cache_missing_items = record_and_find_missing


def _record(items: list[Any], hashes: list[str], cache: Any) -> None:
    """Note where a request's images go in vLLM's cache, and decode those that are not there."""
    ours = [pair for pair in zip(items, hashes, strict=True) if isinstance(pair[0], _Media)]
    for item, name in ours:
        if isinstance(item.media, LazyImage) and not cache.is_cached_item(name):
            item.media.start()
    for item, name in ours:
        loaded = Loaded(item.media, item.io_config is not None, item.key)
        _loader.record(loaded, functools.partial(_is_cached, weakref.ref(cache), name))


def _is_cached(weak_cache: weakref.ref[Any], name: str) -> bool:
    cache = weak_cache()
    return cache is not None and cache.is_cached_item(name)

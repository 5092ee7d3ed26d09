"""What vispipe needs of Pillow beyond its public calls."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, child_environment, encode, noise, on_cpu, pixel_config

# Each name is taken from a fresh copy of Pillow in turn, as a later release might rename it.
WITHOUT_NAMES = """
import functools, io, sys, PIL.Image, vispipe
from vispipe.decode.image.pillow import own_pillow
from vispipe.decode.image.other_formats import tiff

file = io.BytesIO()
PIL.Image.new("CMYK", (2, 2)).save(file, "TIFF")  # native code leaves it to Pillow
import_again = own_pillow._import_again

def without(path):
    for name in [name for name in sys.modules if name.startswith(own_pillow._PACKAGE)]:
        del sys.modules[name]
    copy, (*owners, name) = import_again(), path.split(".")
    owner = functools.reduce(getattr, owners, copy)
    for holder in getattr(owner, "__mro__", [owner]):
        if name in vars(holder):
            delattr(holder, name)
    return copy

for path in sys.argv[1:]:
    own_pillow._import_again = functools.cache(functools.partial(without, path))
    for cached in (own_pillow.package, own_pillow._package, tiff._stored_class):
        cached.cache_clear()
    for item in (file.getvalue(), PIL.Image.open(file)):
        try:
            vispipe.Pipeline("vit", "cpu")([item], on_error="skip")
        except vispipe.Error as error:
            print(type(error).__name__, error)
"""


def test_a_missing_name_fails_the_call_and_not_the_file():
    paths = [
        *("Image._decompression_bomb_check", "Image.Exif", "Image.Exif.load"),
        "TiffImagePlugin.warnings",
        *("TiffImagePlugin.TiffImageFile._setup", "TiffImagePlugin.TiffImageFile.load_end"),
    ]
    command = [sys.executable, "-c", WITHOUT_NAMES, *paths]
    lines = subprocess.check_output(command, env=child_environment(), text=True).splitlines()
    starts = [f"Error Pillow {Image.__version__} lacks {p.split('.')[-1]!r}" for p in paths]
    assert [line.partition(",")[0] for line in lines] == np.repeat(starts, 2).tolist()


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_later_page_of_a_tiff_is_read_whatever_the_first_holds(compression):
    pixels = noise(np.random.default_rng(0), 5, 7)
    pages = {"save_all": True, "append_images": [Image.fromarray(pixels)]}
    data = encode(Image.new("F", (3, 2)), "TIFF", compression=compression, **pages)
    image = Image.open(io.BytesIO(data))
    image.seek(1)
    assert_same_bits(on_cpu(pixel_config(), [image])[0], pixels)

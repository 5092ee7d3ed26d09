"""Writes the generated charts in this folder, and the tensors that presets read."""

from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save

HERE = Path(__file__).parent

# Rings whose spacing shrinks outwards: any aliasing in a resize shows as false rings.
y, x = np.mgrid[-150:150, -200:200]
rings = 127.5 + 127.5 * np.cos((x * x + y * y) * np.pi / 600)
Image.fromarray(rings.round().astype(np.uint8)).save(HERE / "zone_plate.png", optimize=True)

# Saturated bars with hard edges, which make a resize overshoot, above a grey ramp.
bars = np.array([[r, g, b] for g in (255, 0) for r in (255, 0) for b in (255, 0)], np.uint8)
chart = np.tile(bars.repeat(32, axis=0), (361, 1, 1))
chart[270:] = np.arange(256)[:, None]
Image.fromarray(chart).save(HERE / "colour_bars.png", optimize=True)

y, x = np.mgrid[:224, :224] - 111.5
tensors = {"low": np.linspace(-2, -1, 224, dtype=np.float32), "keep": x * x + y * y <= 112**2}
(HERE.parent / "configs" / "demo.safetensors").write_bytes(save(tensors))

sample, frequency = np.mgrid[:64, :16]
basis = np.cos(np.pi * (sample + 0.5) * frequency / 64) * np.sqrt(np.where(frequency, 2, 1) / 64)
np.save(HERE.parent / "configs" / "projection.npy", basis.astype(np.float32))

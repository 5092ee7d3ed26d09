"""Draws the README's chart: python -m benchmarks.chart FIGURES.json docs/speed.svg."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.measure import Row

# Each bar's title, and then its row: the group, and a part of the measure and of the peer's name.
RATIOS = [
    ("Files of every size and format, beside nvImageCodec", "tail", "", ""),
    ("The same files, beside DALI", "dali", "tail, `map`", ""),
    ("Baseline JPEG, beside nvImageCodec", "tail_baseline", "", ""),
    ("A quarter progressive, beside nvImageCodec", "photographs", "", ""),
    ("Lossy WebP, beside nvImageCodec", "webp", "", ""),
    ("TIFF, beside nvImageCodec", "tiff", "", ""),
    ("AVIF, beside Pillow on all cores", "avif", "", "one thread"),
    ("One 1080p PNG, beside nvImageCodec", "png_fhd", "", ""),
    ("One progressive JPEG, beside nvImageCodec", "progressive_fhd", "", ""),
    ("A server of ViT-B/32, beside LitServe", "serve", "tail, 64", "LitServe"),
    ("Satellite bands, beside torch", "sample_arrays", "hwc, one size, torch", ""),
    ("sum alone, beside torch", "reductions", "sum over row, column", ""),
    ("matmul alone, beside cuBLAS", "reductions", "matmul", ""),
]
SHARES = [
    ("ViT-L/14", "vit_l14", "on tail", "alone"),
    ("ResNet-50", "resnet50", "on tail", "alone"),
    ("ViT-B/32", "vit_b32", "on tail", "alone"),
]
FASTER, SLOWER = "#1f6feb", "#cf222e"


def _ratios(figures: dict, bars: list[tuple[str, str, str, str]]) -> list[float]:
    """Of the rows that match a bar, the one with the shortest measure is taken."""
    ratios = []
    for _, group, measure, peer in bars:
        rows = [Row(**row) for row in figures["groups"][group]]
        matching = [row for row in rows if measure in row.measure and peer in row.peer]
        ratios.append(min(matching, key=lambda row: len(row.measure)).ratio)
    return ratios


def draw(figures: dict, target: str) -> None:
    plt.rcParams.update({"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "vispipe"})
    heights = [len(RATIOS), len(SHARES)]
    figure, (top, bottom) = plt.subplots(
        2, figsize=(8, 5), layout="constrained", height_ratios=heights
    )
    ratios = _ratios(figures, RATIOS)
    colours = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
    bars = top.barh(range(len(RATIOS)), [ratio - 1 for ratio in ratios], 0.7, 1, color=colours)
    top.bar_label(bars, [f"{ratio:.2g}x" for ratio in ratios], padding=3)
    top.set(xscale="log", xlim=(0.5 * min(ratios), 1.6 * max(ratios)))
    top.axvline(1, color="#57606a", linewidth=1)
    top.set_title(f"Speed over the peer's, on an {figures['card']}", fontsize=11, loc="right")
    shares = _ratios(figures, SHARES)
    bottom.barh(range(len(SHARES)), 1, 0.7, color="#d0d7de")
    bars = bottom.barh(range(len(SHARES)), shares, 0.7, color=FASTER)
    bottom.bar_label(bars, [f"{share:.0%}" for share in shares], padding=3)
    bottom.set_title(
        "A model's share of its own rate, on files of every size", fontsize=11, loc="right"
    )
    for panel, listed in (top, RATIOS), (bottom, SHARES):
        panel.xaxis.set_visible(False)
        panel.set_yticks(range(len(listed)), [title for title, *_ in listed])
        panel.invert_yaxis()
        panel.spines[:].set_visible(False)
        panel.tick_params(length=0)
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])

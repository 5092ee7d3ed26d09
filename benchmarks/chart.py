"""Draws the README's chart: python -m benchmarks.chart FIGURES.json docs/speed.svg."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.measure import Row

# Each bar's title and peer, and then its row: the group, the measure and a part of the peer's name.
BARS = [
    ("The web's mix of formats", "NVIDIA's decoders", "end_to_end", "wild, `map`", ""),
    ("Baseline JPEG", "NVIDIA's decoders", "end_to_end", "web, `map`", ""),
    ("Progressive JPEG", "NVIDIA's decoders", "end_to_end", "progressive, `map`", ""),
    ("PNG", "NVIDIA's decoders", "end_to_end", "png, `map`", ""),
    ("2-megapixel JPEG", "NVIDIA's decoders", "end_to_end", "fhd, `map`", ""),
    ("12-megapixel JPEG", "NVIDIA's decoders", "end_to_end", "12mp, `map`", ""),
    ("One image", "torchvision", "latency", "web, one image", ""),
    ("64 clients", "torchvision", "clients", "64 at once", ""),
    ("Loaded PIL images", "Hugging Face", "loaded", "web, loaded PIL images", ""),
    ("Video files", "Hugging Face", "video", "files", "resizing on the CPU"),
    ("No GPU", "Pillow on all cores", "cpu", "web, CPU back end", "Pillow"),
    ("A chain of five stages", "torch.compile", "chain", "chain", "torch.compile"),
    ("sum alone", "torch", "reductions", "sum over row, column", ""),
    ("gelu alone", "torch", "single_stages", "gelu", ""),
    ("matmul alone", "cuBLAS", "reductions", "matmul 65536x768x1024", ""),
]
FASTER, SLOWER = "#1f6feb", "#cf222e"


def _ratio(rows: list[dict], measure: str, peer: str) -> float:
    return next(
        Row(**row).ratio for row in rows if row["measure"] == measure and peer in row["peer"]
    )


def draw(figures: dict, target: str) -> None:
    plt.rcParams.update({"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "vispipe"})
    figure, panel = plt.subplots(figsize=(8, 4.6), layout="constrained")
    ratios = [_ratio(figures["groups"][group], *row) for _, _, group, *row in BARS]
    colours = [FASTER if ratio >= 1 else SLOWER for ratio in ratios]
    bars = panel.barh(range(len(BARS)), [ratio - 1 for ratio in ratios], 0.7, 1, color=colours)
    panel.bar_label(bars, [f"{ratio:.2g}x" for ratio in ratios], padding=3)
    panel.set(xscale="log", xlim=(0.5 * min(ratios), 1.4 * max(ratios)))
    panel.axvline(1, color="#57606a", linewidth=1)
    panel.xaxis.set_visible(False)
    panel.set_yticks(range(len(BARS)), [f"{title}, beside {peer}" for title, peer, *_ in BARS])
    panel.invert_yaxis()
    panel.spines[:].set_visible(False)
    panel.tick_params(length=0)
    figure.suptitle(f"Speed as a multiple of the peer's (log scale), on an {figures['card']}")
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])

"""Draws the README's chart: python -m benchmarks.chart FIGURES.json docs/speed.svg."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {
    "wild": "The web's mix of formats",
    "web": "Baseline JPEG, web sizes",
    "progressive": "Progressive JPEG",
    "png": "PNG",
    "fhd": "1920x1080 JPEG",
    "12mp": "12-megapixel JPEG",
}
OURS, THEIRS = "#1f6feb", "#9aa4af"


def draw(figures: dict, target: str) -> None:
    plt.rcParams.update({"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "vispipe"})
    figure, panel = plt.subplots(figsize=(8, 4), layout="constrained")
    found = {row["measure"]: row for row in figures["groups"]["end_to_end"]}
    rows = [found[f"{name}, `map`"] for name in TITLES]
    sides = [
        ("ours", -0.2, OURS, "vispipe, from bytes to CLIP's exact tensor"),
        ("theirs", 0.2, THEIRS, "The faster of nvImageCodec and nvJPEG, decoding only"),
    ]
    for side, shift, colour, label in sides:
        places, rates = [n + shift for n in range(len(rows))], [row[side] for row in rows]
        bars = panel.barh(places, rates, 0.4, color=colour, label=label)
        ratios = [f" ({row['ours'] / row['theirs']:.1f}x)" * (side == "ours") for row in rows]
        texts = [f"{rate:,.0f}{ratio}" for rate, ratio in zip(rates, ratios, strict=True)]
        panel.bar_label(bars, texts, padding=3)
    panel.set(xlim=(0, 1.22 * max(row["ours"] for row in rows)), xticks=[])
    panel.set_yticks(range(len(rows)), TITLES.values())
    panel.invert_yaxis()
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.tick_params(length=0)
    panel.legend(loc="lower right", frameon=False)
    figure.suptitle(f"Images a second, on an {figures['card']}")
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])

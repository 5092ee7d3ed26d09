"""Draws the README's chart: python -m benchmarks.chart FIGURES.json docs/speed.svg."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {"web": "Web images", "fhd": "1920x1080", "12mp": "12 megapixels"}
PEERS = {
    "nvJPEG alone, torchvision": "nvJPEG in torchvision, decoding only",
    "nvJPEG alone, nvImageCodec": "nvImageCodec, decoding only",
    "torchvision end to end": "torchvision on CUDA",
}
OURS, THEIRS = "#1f6feb", "#9aa4af"


def rates(rows: list[dict], name: str) -> dict[str, float]:
    calls = {row["peer"]: row for row in rows if row["measure"] == f"{name}, one call"}
    (unseen,) = (row for row in rows if row["measure"].startswith(f"{name}, first pass"))
    ours = {
        "vispipe": calls["torchvision end to end"]["ours"],
        "vispipe, sizes not seen before": unseen["ours"],
    }
    return ours | {label: calls[peer]["theirs"] for peer, label in PEERS.items() if peer in calls}


def draw(figures: dict, target: str) -> None:
    plt.rcParams.update({"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "vispipe"})
    figure, panels = plt.subplots(1, 3, figsize=(10, 2.5), sharey=True, layout="constrained")
    for panel, (name, title) in zip(panels, TITLES.items(), strict=True):
        own = rates(figures["groups"]["end_to_end"], name)
        colours = [OURS if label.startswith("vispipe") else THEIRS for label in own]
        bars = panel.barh(list(own), list(own.values()), color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set(xlim=(0, 1.3 * max(own.values())), xticks=[])
        panel.set_title(title, loc="left", fontweight="bold", fontsize=10)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    panels[0].invert_yaxis()
    figure.suptitle(f"Images a second from JPEG bytes to CLIP's tensor, on an {figures['card']}")
    figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])

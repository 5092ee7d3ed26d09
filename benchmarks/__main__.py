"""Prints the figures as Markdown tables. Every output is checked before it is timed."""

import argparse
import os
from importlib import metadata
from pathlib import Path

import torch

from benchmarks import images, service, tensors

GROUPS = {
    group.__name__: group
    for group in (
        *(images.end_to_end, images.latency, images.decoded, images.qwen2_vl),
        *(images.kernels, images.cpu, service.clients),
        *(tensors.single_stages, tensors.reductions, tensors.chain),
    )
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("photos", type=Path, help="a folder of .jpg photographs")
parser.add_argument("--only", nargs="+", choices=GROUPS, help="by default, all that can run here")
arguments = parser.parse_args()

has_gpu = torch.cuda.is_available()
print(
    torch.cuda.get_device_name() if has_gpu else "no GPU",
    f"with {len(os.sched_getaffinity(0))} cores",
)
print(
    ", ".join(
        f"{p} {metadata.version(p)}" for p in ("torch", "torchvision", "transformers", "pillow")
    )
)
for name in arguments.only or (GROUPS if has_gpu else ["cpu"]):
    rows = list(GROUPS[name](arguments.photos))
    print(
        f"\n### {name}\n\n| Measure | vispipe | Peer | Its figure | Ratio |\n|---|--:|---|--:|--:|"
    )
    print("\n".join(row.line() for row in rows), flush=True)

"""Prints the figures as Markdown tables. Every output is checked before it is timed."""

import argparse
import gc
import json
import os
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.commands import data_sets, infer, job, serve, start_up
from benchmarks.inputs.traffic_files import Setup
from benchmarks.library import (
    accelerate,
    boxes,
    documents,
    end_to_end_peers,
    images,
    model_share,
    opencv,
    portable,
    samples,
    service,
    tensors,
    traffic,
    video,
)

GROUPS = {
    group.__name__: group
    for group in (
        *(images.end_to_end, images.latency, images.loaded, images.decoded, images.qwen2_vl),
        *(images.kernels, images.cpu, service.clients, start_up.start_up, job.job),
        *(tensors.single_stages, tensors.reductions, tensors.chain),
        *(accelerate.accelerate, data_sets.parquet, data_sets.parquet_memory),
        *(boxes.boxes, boxes.boxes_on_cpu),
        *(video.video, video.video_on_cpu),
        *(video.every_frame, video.every_frame_on_cpu),
        *(samples.sample_arrays, samples.sample_files, samples.samples_on_cpu),
        opencv.opencv,
        documents.documents,
        portable.wgpu,
    )
}
# These take a `Setup`, where the others take only its folder.
TRAFFIC = traffic.GROUPS | model_share.GROUPS | infer.GROUPS | serve.GROUPS
TRAFFIC |= end_to_end_peers.GROUPS
NAMES = [*GROUPS, *TRAFFIC]
WITHOUT_GPU = [
    "cpu",
    "boxes_on_cpu",
    "video_on_cpu",
    "every_frame_on_cpu",
    "opencv",
    "samples_on_cpu",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("photos", type=Path, help="a folder of .jpg photographs")
parser.add_argument("--only", nargs="+", choices=NAMES, help="by default, all if there is a GPU")
parser.add_argument("--json", type=Path, help="also save the figures, for benchmarks.chart")
parser.add_argument("--scale", type=float, default=1, help="of real traffic's files and batches")
parser.add_argument("--edition", type=int, default=0, help="another draw of real traffic's files")
arguments = parser.parse_args()
if arguments.scale <= 0:
    parser.error("--scale must be above zero")
setup = Setup(arguments.photos, arguments.scale, arguments.edition)

has_gpu = torch.cuda.is_available()
gpu = torch.cuda.get_device_name() if has_gpu else "no GPU"
print(f"{gpu} with {len(os.sched_getaffinity(0))} cores")
packages = ("torch", "torchvision", "transformers", "pillow")
print(", ".join(f"{package} {metadata.version(package)}" for package in packages))
groups = {}
for name in arguments.only or (NAMES if has_gpu else WITHOUT_GPU):
    gc.collect()
    torch.cuda.empty_cache()  # or a group's other processes would find the GPU full
    rows = list(TRAFFIC[name](setup) if name in TRAFFIC else GROUPS[name](setup.folder))
    print(f"\n### {name}\n\n| Measure | vispipe | Peer | Its figure | Ratio |")
    print("|---|--:|---|--:|--:|", *(row.line() for row in rows), sep="\n", flush=True)
    groups[name] = [row._asdict() for row in rows]
    if arguments.json:
        arguments.json.write_text(json.dumps({"card": gpu, "groups": groups}, indent=1))

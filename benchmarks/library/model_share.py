"""How much of its own rate a model keeps when it is fed from files, beside a tuned DataLoader.

The models have random weights, and run eagerly on the device that vispipe uses.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import torch
import torchvision
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2
from transformers import CLIPVisionConfig, CLIPVisionModel

import vispipe
from benchmarks.inputs.traffic_files import Setup, build
from benchmarks.library.images import RATE, VALUES, new_sizes, pillow_rgb
from benchmarks.library.traffic import DEVICE, PASSES, batches, checked_files, reference
from benchmarks.measure import Row, median, once, require
from vispipe.base.threads import cores

BATCH = 256
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32  # most CPUs only emulate bf16
# A worker takes only so many files at once, since a whole batch would leave the others idle.
_WORKER_BATCH = 16
_RESIZE = v2.Resize(224, v2.InterpolationMode.BICUBIC)


def vit_b32() -> torch.nn.Module:
    return CLIPVisionModel(CLIPVisionConfig(patch_size=32))


def _vit_l14() -> torch.nn.Module:
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "patch_size": 14}
    return CLIPVisionModel(CLIPVisionConfig(num_hidden_layers=24, num_attention_heads=16, **sizes))


class _Crops(Dataset[torch.Tensor]):
    """Gives u8 [3, 224, 224], through torchvision's vectorised resize of 8-bit pixels."""

    def __init__(self, files: list[bytes]) -> None:
        self.files = files

    def __len__(self) -> int:
        return PASSES * len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        image = pillow_rgb(self.files[index % len(self.files)])
        resized = _RESIZE(v2.functional.pil_to_tensor(image))
        top, left = ((side - 224) // 2 for side in resized.shape[1:])
        return resized[:, top : top + 224, left : left + 224]


def _loaded(loader: DataLoader[torch.Tensor], size: int) -> Iterator[torch.Tensor]:
    """Yield bf16 [size, 3, 224, 224]. Only bytes cross the bus, and the device normalizes them."""
    parts = []
    for number, part in enumerate(loader, 1):
        parts.append(part.to(DEVICE, non_blocking=True))
        if sum(map(len, parts)) >= size or number == len(loader):
            yield VALUES(torch.cat(parts)).to(torch.bfloat16)
            parts = []


def _run(model: torch.nn.Module, source: Callable[[], Iterable[torch.Tensor]]) -> None:
    with torch.inference_mode():
        for pixel_values in source():
            model(pixel_values.to(DTYPE))


def _ready(make: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    with torch.device(DEVICE):
        return make().to(DTYPE).eval()


@cache
def with_data_loader(setup: Setup) -> tuple[str, float]:
    """Return the peer's name, and the images of tail a second that it gives ViT-B/32."""
    model, files, size = _ready(vit_b32), build(setup, "tail"), setup.scaled(BATCH)
    loader = DataLoader(
        _Crops(files),
        min(size, _WORKER_BATCH),
        num_workers=cores(),
        pin_memory=DEVICE == "cuda",
        prefetch_factor=4,
        persistent_workers=True,
    )
    source = partial(_loaded, loader, size)
    # This pass also starts the workers. The peer rounds its values in another order.
    outputs = torch.cat([batch.cpu() for batch in source()])[: len(files)]
    is_close = torch.allclose(outputs, reference(setup, "tail"), rtol=0, atol=0.02)
    require(is_close, "the DataLoader's tensors differ")
    seconds = once(partial(_run, model, source))  # one pass is long enough to be steady
    return f"a DataLoader with {cores()} workers", PASSES * len(files) / seconds


def _mapped(
    pipe: vispipe.Pipeline, files: list[bytes], size: int, waits: list[float]
) -> Iterator[torch.Tensor]:
    """Yield the batches, and add the seconds until the first one to `waits`."""
    start = time.perf_counter()
    for number, batch in enumerate(batches(pipe, files, size)):
        if not number:
            waits.append(time.perf_counter() - start)
        yield batch.torch()["pixel_values"]


def share(title: str, make: Callable[[], torch.nn.Module], setup: Setup) -> Iterator[Row]:
    """The ratio to the model alone is the share."""
    size = setup.scaled(BATCH)
    model = _ready(make)
    # Both sides run equally many batches, since a card slows down once it is at its power limit.
    ready = reference(setup, "tail").to(DEVICE).split(size) * PASSES
    alone = sum(map(len, ready)) / median(partial(_run, model, lambda: ready))
    with vispipe.Pipeline("clip", DEVICE) as pipe:
        for name in ("tail, baseline", "tail"):
            files = checked_files(pipe, setup, name, size)
            waits: list[float] = []
            with new_sizes():
                seconds = median(partial(_run, model, partial(_mapped, pipe, files, size, waits)))
            rate = PASSES * len(files) / seconds
            yield Row(f"{title} on {name}", RATE, rate, "the model alone", alone)
            wait = 1000 * statistics.median(waits)
            yield Row(f"{title} on {name}: the wait for the first batch", "ms", wait)
    if make is vit_b32:  # the DataLoader is the limit with any of the models
        yield Row(f"{title} on tail", RATE, rate, *with_data_loader(setup))


GROUPS = {
    "vit_b32": partial(share, "ViT-B/32", vit_b32),
    "resnet50": partial(share, "ResNet-50", torchvision.models.resnet50),
    "vit_l14": partial(share, "ViT-L/14", _vit_l14),
}

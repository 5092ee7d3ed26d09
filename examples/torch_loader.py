"""Trains a linear classifier from a DataLoader whose workers only read files.

Usage: python examples/torch_loader.py FOLDER   (with a folder for each class; needs torch)
The bytes are decoded in the main process, on the device that trains, so no worker needs CUDA.
"""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import vispipe

CONFIG = {
    "stages": [
        {"op": "resize", "size": [32, 32]},
        {"op": "normalize", "divisor": 255, "mean": 0.5},
    ],
    "output": {"dtype": "f32"},
}


class Files(Dataset):
    def __init__(self, folder: str) -> None:
        self.paths = sorted(Path(folder).glob("*/*.*"))
        self.classes = sorted({path.parent.name for path in self.paths})

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        path = self.paths[index]
        return path.read_bytes(), self.classes.index(path.parent.name)


if __name__ == "__main__":
    files = Files(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
    loader = DataLoader(files, 64, shuffle=True, num_workers=2, persistent_workers=True)
    pipe = vispipe.Pipeline(CONFIG)
    model = torch.nn.Linear(3 * 32 * 32, len(files.classes), device=pipe.device)
    optimizer = torch.optim.Adam(model.parameters())

    for epoch in range(5):
        right = seen = 0
        for contents, labels in loader:
            batch = pipe(contents, on_error="skip")
            if not batch.indices:
                continue
            labels = labels[batch.indices].to(pipe.device)  # a bad file takes its label with it
            logits = model(batch.torch()["pixel_values"].flatten(1))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            right, seen = right + int((logits.argmax(1) == labels).sum()), seen + len(labels)
        print(f"epoch {epoch}: {right} of {seen} right")

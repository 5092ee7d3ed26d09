"""Finds small things in large images, by running DETR on overlapping windows of each.

Usage: python examples/small_objects.py IMAGE...   (needs torch, torchvision, timm and transformers)
"""

import sys

import torch
from torchvision.ops import batched_nms
from transformers import AutoModelForObjectDetection
from transformers.image_transforms import center_to_corners_format

import vispipe

WINDOW = 640
CONFIG = {
    "stages": [
        {"op": "tiles", "size": WINDOW, "overlap": 0.2},
        {
            "op": "normalize",
            "divisor": 255,
            "mean": [0.485, 0.456, 0.406],
            "std": [0.229, 0.224, 0.225],
        },
    ]
}
files = sys.argv[1:] or sys.exit(__doc__)

windows = vispipe.Pipeline(CONFIG, dtype="f32")
detr = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
detr.to(windows.device)

for batch in windows.map(files, batch_size=1, on_error="skip"):
    for error in batch.errors.values():
        print(error, file=sys.stderr)
    if not batch.indices:
        continue
    with torch.inference_mode():
        outputs = [detr(some) for some in batch.torch()["pixel_values"].split(8)]
    logits = torch.cat([output.logits for output in outputs])
    shares = torch.cat([output.pred_boxes for output in outputs])  # of the window's sides
    (boxes,) = batch.boxes_to_source(center_to_corners_format(shares) * WINDOW)
    scores, kinds = logits.flatten(0, 1).softmax(-1)[:, :-1].max(-1)  # the last class is "nothing"
    # A thing that lies in several windows is found in each.
    for best in batched_nms(boxes, scores, kinds, 0.5).tolist():
        if scores[best] > 0.9:
            label = detr.config.id2label[int(kinds[best])]
            print(batch.sources[0], boxes[best].round().int().tolist(), label, sep="\t")

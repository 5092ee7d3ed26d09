"""Classifies images with ResNet-50 twice: behind its own processor, and behind vispipe.

Usage: python examples/same_logits.py IMAGE...   (needs torch, torchvision and transformers)
"""

import sys

import torch
from transformers import AutoImageProcessor, AutoModelForImageClassification

import vispipe

MODEL = "microsoft/resnet-50"
files = sys.argv[1:] or sys.exit(__doc__)

pipe = vispipe.Pipeline.from_pretrained(MODEL, dtype="f32")
model = AutoModelForImageClassification.from_pretrained(MODEL).eval().to(pipe.device)
processor = AutoImageProcessor.from_pretrained(MODEL)

with torch.inference_mode():
    theirs = model(**processor(files, return_tensors="pt").to(pipe.device)).logits
    ours = model(**pipe(files).torch()).logits

for file, best in zip(files, ours.argmax(1).tolist(), strict=True):
    print(f"{file}: {model.config.id2label[best]}")
if not torch.equal(ours, theirs):
    sys.exit(f"The logits differ by up to {(ours - theirs).abs().max():.3g}.")
print("The logits are equal.")

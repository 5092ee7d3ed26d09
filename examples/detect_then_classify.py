"""Finds things with DETR, and has ResNet-50 name each one. Every file is decoded once.

Usage: python examples/detect_then_classify.py IMAGE...   (needs torch, timm and transformers)
"""

import sys

import torch
from transformers import AutoModelForImageClassification, AutoModelForObjectDetection
from transformers.image_transforms import center_to_corners_format

import vispipe

DETECTOR, CLASSIFIER = "facebook/detr-resnet-50", "microsoft/resnet-50"
files = sys.argv[1:] or sys.exit(__doc__)

first = vispipe.Pipeline.from_pretrained(DETECTOR, dtype="f32")
second = vispipe.Pipeline.from_pretrained(CLASSIFIER, dtype="f32")
detector = AutoModelForObjectDetection.from_pretrained(DETECTOR).eval().to(first.device)
classifier = AutoModelForImageClassification.from_pretrained(CLASSIFIER).eval().to(first.device)

images = first.decode(files, on_error="skip")
for error in images.errors.values():
    print(error, file=sys.stderr)
if not images:
    sys.exit(1)

with torch.inference_mode():
    detections = detector(**first(images).torch())
    scores, kinds = detections.logits.softmax(-1)[..., :-1].max(-1)  # the last class is "nothing"
    # DETR gives shares of each image's width and height.
    sizes = scores.new_tensor([image.shape[1::-1] * 2 for image in images])
    corners = center_to_corners_format(detections.pred_boxes) * sizes[:, None]
    boxes = [candidates[is_sure] for candidates, is_sure in zip(corners, scores > 0.9, strict=True)]

    crops = second(images, boxes=boxes, on_error="skip")
    names = iter(classifier(**crops.torch()).logits.argmax(1).tolist())

for index, error in crops.errors.items():
    print(f"{files[images.indices[index]]}: {error.cause}", file=sys.stderr)
for index, errors in crops.box_errors.items():
    for error in errors.values():
        print(f"{files[images.indices[index]]}: {error.cause}", file=sys.stderr)
for index, numbers in zip(crops.indices, crops.box_indices, strict=True):
    sure_boxes = boxes[index][numbers].round().int().tolist()
    sure_kinds = kinds[index][scores[index] > 0.9][numbers].tolist()
    for box, kind in zip(sure_boxes, sure_kinds, strict=True):
        labels = detector.config.id2label[kind], classifier.config.id2label[next(names)]
        print(files[images.indices[index]], box, *labels, sep="\t")

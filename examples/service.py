"""An image classifier behind HTTP.

pip install ".[examples]" torch transformers
uvicorn examples.service:app
curl -F image=@sample_images/coffee.jpg localhost:8000/classify
curl localhost:8000/metrics
"""

import asyncio
import queue
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import torch
from fastapi import FastAPI, HTTPException, Response, UploadFile
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from transformers import AutoModelForImageClassification

import vispipe

MODEL = "microsoft/resnet-50"
MAX_UPLOAD_BYTES = 64 << 20

pipe = vispipe.Pipeline.from_pretrained(MODEL, dtype="f32", max_device_bytes=2 << 30, max_queue=256)
model = AutoModelForImageClassification.from_pretrained(MODEL).eval().to(pipe.device)


class PipelineMetrics(Collector):
    def collect(self) -> Iterator[Metric]:
        stats = pipe.stats()
        for name in ("batches", "succeeded"):
            yield CounterMetricFamily(f"vispipe_{name}", name, stats[name])
        for name in ("queue_depth", "device_bytes", "pinned_bytes", "output_bytes"):
            yield GaugeMetricFamily(f"vispipe_{name}", name, stats[name])
        errors = CounterMetricFamily("vispipe_errors", "failed inputs", labels=["cause"])
        for cause, count in stats["errors"].items():
            errors.add_metric([cause], count)
        latency = GaugeMetricFamily("vispipe_latency_seconds", "recent requests", labels=["rank"])
        for rank, seconds in stats["latency_seconds"].items():
            latency.add_metric([rank], seconds or 0)
        yield from (errors, latency)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    with pipe:
        pipe.warmup()
        yield


app = FastAPI(lifespan=lifespan)
REGISTRY.register(PipelineMetrics())


@torch.inference_mode()
def predict(batch: vispipe.Batch) -> dict[str, Any]:
    score, best = model(**batch.torch()).logits[0].softmax(0).max(0)
    return {"label": model.config.id2label[int(best)], "score": float(score)}


@app.post("/classify")
async def classify(image: UploadFile) -> dict[str, Any]:
    data = await image.read(MAX_UPLOAD_BYTES + 1)
    if len(data) > MAX_UPLOAD_BYTES:
        raise HTTPException(413, f"the limit is {MAX_UPLOAD_BYTES:,} bytes")
    try:
        # With timeout=0 a full queue raises, where waiting would stall the event loop.
        batch = await asyncio.wrap_future(pipe.submit(data, timeout=0))
    except vispipe.InputError as error:
        raise HTTPException(422, error.cause) from None
    except (queue.Full, vispipe.DeviceError) as error:
        raise HTTPException(503, str(error)) from None
    return await asyncio.to_thread(predict, batch)


@app.get("/metrics")
def metrics() -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

"""A CLIP vision tower behind LitServe, with its own processor. `serve.py` starts it.

It takes a file's bytes and writes its JSON in the worker, which spares it FastAPI's slowest parts.
"""

import io
import sys
from typing import Annotated

import litserve
import msgspec
from fastapi import Body, Response
from PIL import Image

from vispipe.base.threads import cores


class Embedder(litserve.LitAPI):
    def __init__(self, folder: str, workers: int, batch_size: int, wait: float) -> None:
        super().__init__(max_batch_size=batch_size, batch_timeout=wait)
        self.folder = folder
        self.threads = max(cores() // workers, 1)

    def setup(self, device: str) -> None:
        import torch  # only the workers need these two
        import transformers

        transformers.logging.disable_progress_bar()
        torch.set_num_threads(self.threads)
        self.processor = transformers.AutoImageProcessor.from_pretrained(self.folder)
        kind = transformers.CLIPVisionModelWithProjection
        self.model = kind.from_pretrained(self.folder, dtype="auto").to(device)
        for size in range(1, self.max_batch_size + 1):  # the first batch of each size is slow
            self.predict([Image.new("RGB", (300, 300))] * size)

    def decode_request(self, request: Annotated[bytes, Body()]) -> Image.Image:
        return Image.open(io.BytesIO(request)).convert("RGB")

    def batch(self, inputs: list[Image.Image]) -> list[Image.Image]:
        return inputs

    def predict(self, images):
        import torch

        with torch.inference_mode():
            pixels = self.processor(images, return_tensors="pt")["pixel_values"]
            outputs = self.model(pixels.to(self.model.device, self.model.dtype))
        vectors = outputs.image_embeds.tolist()
        return vectors if isinstance(images, list) else vectors[0]

    def encode_response(self, output: list[float]) -> Response:
        return Response(msgspec.json.encode([output]), media_type="application/json")


if __name__ == "__main__":
    folder, device, workers, batch_size, wait, queue, port = sys.argv[1:]
    api = Embedder(folder, int(workers), int(batch_size), float(wait))
    server = litserve.LitServer(
        api,
        accelerator=device,
        devices=1,
        workers_per_device=int(workers),
        timeout=False,
        fast_queue=queue == "zmq",
    )
    server.run(
        host="127.0.0.1",
        port=port,
        num_api_servers=min(int(workers), 4),
        log_level="error",
        generate_client_file=False,
        timeout_keep_alive=75,
    )

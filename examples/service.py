"""An image classifier inside a FastAPI service of your own.

pip install ".[serve,transformers]"
uvicorn examples.service:app
curl -F image=@sample_images/coffee.jpg localhost:8000/vision/predict
curl localhost:8000/vision/metrics
"""

from fastapi import FastAPI

import vispipe

app = FastAPI()
app.mount("/vision", vispipe.asgi_app(vispipe.load("microsoft/resnet-50")))

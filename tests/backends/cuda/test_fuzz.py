"""Damaged files: whatever the CPU back end makes of one, the GPU's makes the same.

VISPIPE_FUZZ_BATCHES sets the length of the run.
"""

import os
import subprocess
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
from shim import SANITIZE
from support import (
    indexers,
    jpeg_maker,
    outcomes,
    pixel_config,
    png_maker,
    progressive_maker,
    webp_maker,
)

import vispipe

CROP = {"op": "resize", "shortest": 16}, {"op": "center_crop", "size": 9}
CONFIGS = [pixel_config(max_pixels=10**6), pixel_config(*CROP, max_pixels=10**6, alpha=[1, 2, 3])]
# For each route: what makes a file, what turns and damages it, and the batches on the shim.
FORMATS = {
    "gpu: JPEG": (partial(jpeg_maker.any_file, largest=90), jpeg_maker, 5),
    "gpu: progressive JPEG": (partial(progressive_maker.any_file, largest=60), jpeg_maker, 2),
    "gpu: PNG": (png_maker.any_file, png_maker, 2),
    "gpu: WebP": (webp_maker.any_file, webp_maker, 1),
}


@pytest.mark.parametrize("route", FORMATS)
@pytest.mark.parametrize("config", range(len(CONFIGS)))
def test_mutations(kernels, config, route):
    pipe, reference = kernels(CONFIGS[config]), vispipe.Pipeline(CONFIGS[config], "cpu")
    (make, maker, batches), seen = FORMATS[route], Counter()
    for seed in range(int(os.environ.get("VISPIPE_FUZZ_BATCHES", kernels.count(batches, 0, 60)))):
        rng = np.random.default_rng([config, seed])
        files = []
        for _ in range(6):
            valid = maker.turned(make(rng), int(rng.integers(1, 9)))
            files += [valid, *(maker.mutated(rng, valid) for _ in range(10))]
        expected, batch_size = outcomes(reference, files)[0], int(rng.choice([1, 7, 66]))
        for indexer in indexers.NAMES if "progressive" in route else indexers.NAMES[:1]:
            with indexers.only(indexer):
                results, routes = outcomes(pipe, files, batch_size)
            np.testing.assert_equal(results, expected, err_msg=f"seed {seed}, {indexer}")
            seen.update(routes)
    print(dict(seen))
    assert seen[route] > seen.total() / 6  # more than the valid files
    assert seen["cpu: damaged"] > 0
    assert seen["cpu: unusual header" if maker is jpeg_maker else "cpu: another format"] > 0


@pytest.mark.skipif(SANITIZE or sys.platform != "linux", reason="starts the sanitized run")
@pytest.mark.parametrize("kernels", ["shim"], indirect=True)
@pytest.mark.parametrize(
    ("selection", "count"), [("test_mutations", 8), ("test_chains_of_resizes or large_matrix", 2)]
)
def test_under_address_sanitizer(kernels, selection, count, request):
    library = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(library):
        pytest.skip("needs libasan")
    settings = {
        "VISPIPE_SANITIZE": "1",
        "LD_PRELOAD": f"{library} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    # Collecting the other files would import torch and transformers, which is slow here.
    files = [
        request.path.parents[2] / name
        for name in (
            "backends/cuda/test_fuzz.py",
            "stages/test_operands.py",
            "stages/test_resize.py",
        )
    ]
    command = [sys.executable, "-m", "pytest", "-qs", *files]
    command += ["-k", f"shim and ({selection}) and not sanitizer"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-4000:]
    assert f"{count} passed" in done.stdout

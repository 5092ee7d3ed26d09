"""Chooses which of the tests for every back end also run on wgpu.

The CPU decodes and resizes for it, so those tests would only repeat. Lavapipe takes long over each
new kernel, so most of the others run only if VISPIPE_ALL_WGPU is set.
"""

import os
import re

# Each is a pattern that a test's id starts with, after its folders.
ALWAYS = (
    r"test_presets.py::test_goldens",
    r"test_casts.py::test_(every_half|quantised|every_pair\[wgpu-(f32|i64))",
    r"test_functions.py::.*\b(gelu|log|sin|tanh)\b",
    r"test_operands.py::test_(a_|broadcast|clip|empty|masks_follow|moving|random.*-0\]|tables)",
    r"test_reductions.py::test_(extremes|matmul|norm|on_a_padded|reductions|special|sums)",
    r"test_interpolation.py::test_mirrored",
    r"test_sample_geometry.py::test_(a_band|padding.*i16)",
    r"test_(choices|collation).py",
    r"test_large_tables.py::test_tables_within.*stages0",
    r"test_video.py::test_(patches_span|a_call_map)",
)
ON_REQUEST = (
    "expr/",
    "stages/",
    "plan/",
    "runtime/",
    "base/test_casts.py",
    "test_presets.py",
    "test_pipeline.py",
)


def is_wanted(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if "wgpu" not in (params.get("build"), params.get("any_kernels")):
        return True
    if os.environ.get("VISPIPE_ALL_WGPU"):
        return item.nodeid.removeprefix("tests/").startswith(ON_REQUEST)
    return any(re.match(pattern, f"{item.path.name}::{item.name}") for pattern in ALWAYS)

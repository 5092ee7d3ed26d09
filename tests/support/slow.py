"""Skips the slowest tests and most of the longest sweeps, unless VISPIPE_ALL_TESTS is set."""

import os
import re
import zlib

import pytest

# Each is a pattern that a test's id starts with, after its folders.
SLOW = (
    r"test_job_ray.py::test_a_cluster_equals_one_process",  # a smaller job is always tested
    r"test_native_sanitized.py::.*\[sanitized_all",  # its parsers are always tested
    r"test_job_resume.py::test_each_row_keeps_its_own_label_through_kills",
    r"test_choices.py::test_random_chains.*\[wgpu",
    r"test_operands.py::test_random_chains_over_random_strides\[shim-[1-9]",
    r"test_presets.py::test_goldens\[(shim|wgpu)-smolvlm",
    r"test_models.py::test_presets_equal_hugging_face\[smolvlm",  # fewer sizes are always tested
)
# Of the cases of these, a fixed third always runs.
SWEEPS = (
    r"test_(processors|settings_against_transformers|accelerate_classes|accelerate_videos).py",
    r"test_tasks.py::test_boxes_equal_the_librarys",
)
RUNS_ALL = bool(os.environ.get("VISPIPE_ALL_TESTS"))


def is_slow(item):
    name = f"{item.path.name}::{item.name}"
    if any(re.match(pattern, name) for pattern in SLOW):
        return True
    is_case = hasattr(item, "callspec") and any(re.match(pattern, name) for pattern in SWEEPS)
    return is_case and zlib.crc32(name.encode()) % 3 != 0


def pytest_collection_modifyitems(items):
    if not RUNS_ALL:
        for item in filter(is_slow, items):
            item.add_marker(pytest.mark.skip(reason="needs more time"))

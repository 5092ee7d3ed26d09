"""What the tests of several stages share."""

import pytest


@pytest.fixture
def torch():
    """It is the variant that vispipe equals: with AVX2, and more than one thread."""
    torch = pytest.importorskip("torch")
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs AVX2")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield torch
    torch.set_num_threads(threads)

"""Each plugin passes conformance on the simulated device, with its kernels interpreted."""

import pytest

from core.testing import conformance_tests

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.stand_in]

# The interpreter takes milliseconds for each tile of keys, and for each sequence.
LIMITS = {"max_context": 4096, "max_sequences": 260}


@pytest.fixture(scope="class", autouse=True)
def with_graphs(request, installed):
    with installed(request.cls.vendor), pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORE_GPU_GRAPHS", "1")
        yield


class TestCuda:
    vendor = "cuda"
    test_conformance = staticmethod(conformance_tests(vendor, **LIMITS))


class TestRocm:
    vendor = "rocm"
    test_conformance = staticmethod(conformance_tests(vendor, **LIMITS))


class TestXpu:
    vendor = "xpu"
    test_conformance = staticmethod(conformance_tests(vendor, **LIMITS))

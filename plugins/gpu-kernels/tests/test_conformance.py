"""Each plugin passes conformance on the simulated device, with its kernels interpreted."""

import pytest

from core.testing import conformance_tests
from core.testing.conformance.checks import scale

pytestmark = [pytest.mark.slow, pytest.mark.simulated, pytest.mark.stand_in]

# The interpreter takes milliseconds for each tile of keys, and for each sequence.
CONTEXT, SEQUENCES = 4096, 260


@pytest.fixture(scope="class", autouse=True)
def with_graphs(request, installed):
    with installed(request.cls.vendor), pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORE_GPU_GRAPHS", "1")
        patch.setattr(scale, "SEQUENCES", SEQUENCES)
        yield


class TestCuda:
    vendor = "cuda"
    test_conformance = staticmethod(conformance_tests(vendor, CONTEXT))


class TestRocm:
    vendor = "rocm"
    test_conformance = staticmethod(conformance_tests(vendor, CONTEXT))


class TestXpu:
    vendor = "xpu"
    test_conformance = staticmethod(conformance_tests(vendor, CONTEXT))

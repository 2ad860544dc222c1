import pytest
import transformers

from core.models.transformers_config import OLDEST_TRANSFORMERS

# An older transformers refuses every model, which tests/weights/test_registry.py covers.
if int(transformers.__version__.partition(".")[0]) < OLDEST_TRANSFORMERS:
    collect_ignore = ["test_fallback.py", "test_fp8_fallback.py"]


@pytest.fixture(autouse=True)
def _one_thread(one_torch_thread):
    """For every test in this folder."""

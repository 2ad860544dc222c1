import pytest

from core.testing import tiny_model


@pytest.fixture(autouse=True)
def _one_thread(one_torch_thread):
    """For every test in this folder."""


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a float32 Llama with 6 heads on 2 KV heads, and 333 tokens."""
    folder = tmp_path_factory.mktemp("llama")
    tiny_model("llama", folder)
    return folder

import pytest


@pytest.fixture(autouse=True)
def _one_thread(one_torch_thread):
    """For every test in this folder."""

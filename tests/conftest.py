"""Models that many tests share, since loading one takes longer than most tests do."""

import json
import shutil

import pytest

from core import LLM
from core.config import NO_SPECULATION
from core.loader.hub import ModelSource
from core.testing.models import tiny_model
from tests.support import SMOLLM


@pytest.fixture
def one_torch_thread():
    """On a busy machine, threads that wait for each other make tiny ops many times slower."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def smol_folder():
    source = ModelSource(SMOLLM)
    return source.weight_files(source.folder())[0].parent


@pytest.fixture(scope="session")
def smol(smol_folder):
    """SmolLM2 in float32, where its results are those of transformers."""
    return LLM(smol_folder, dtype="float32", device="cpu", speculative_config=NO_SPECULATION)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random Llama with 333 tokens, a context of 1,024 and no tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model("llama", folder, max_position_embeddings=1024)
    return folder


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    """Like `smol`, it decodes plainly: a token a step, and a reference for prompt look-up."""
    return LLM(tiny_folder, device="cpu", max_logprobs=-1, speculative_config=NO_SPECULATION)


@pytest.fixture
def edited(tmp_path_factory):
    """Copies a model folder. `edited(folder, config={...})` also sets keys in config.json."""

    def copy(source, **changes):
        folder = tmp_path_factory.mktemp("edited")
        for path in source.iterdir():
            if path.stat().st_size > 20 << 20:
                (folder / path.name).symlink_to(path.resolve())
            else:
                shutil.copyfile(path, folder / path.name)
        for name, keys in changes.items():
            path = folder / f"{name}.json"
            path.write_text(json.dumps(json.loads(path.read_bytes()) | keys))
        return folder

    return copy

from types import SimpleNamespace

import pytest

from core.testing import tiny_model
from tests.frozen.test_frozen import installed as frozen  # noqa: F401
from tests.lora.adapters import engine, request, write_adapter
from tests.weights.test_hub import hub  # noqa: F401


@pytest.fixture(autouse=True)
def _one_thread(one_torch_thread):
    pass


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A base model and three unlike adapters. `requests` and `models` end with the base's."""
    root = tmp_path_factory.mktemp("llama")
    model = tiny_model("llama", root / "base", tie_word_embeddings=True, attention_bias=True)
    kinds = {
        "all": {},
        "attention": {"only": "self_attn", "r": 7, "use_rslora": True},
        "mlp": {"only": "down_proj", "r": 1},
    }
    models = [
        write_adapter(model, root / name, seed, base=root / "base", **settings)
        for seed, (name, settings) in enumerate(kinds.items())
    ]
    requests = [request(root / name, name) for name in kinds]
    return SimpleNamespace(
        folder=root / "base", model=model, models=[*models, model], requests=[*requests, None]
    )


@pytest.fixture(scope="session")
def slotted(llama):
    """It has fewer slots than `llama` has adapters."""
    return engine(llama.folder, enable_lora=True, max_loras=2, max_lora_rank=8)

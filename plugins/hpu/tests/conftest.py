import os
from pathlib import Path

import pytest

from core import SamplingParams
from core.testing import tiny_model

MODULES = {"accel0": "4", "accel1": "2", "accel2": "3"}


@pytest.fixture
def host(tmp_path):
    """The root of a file system with three cards, whose module ids follow no order."""
    root = tmp_path / "root"
    (root / "dev/accel").mkdir(parents=True)
    for name, module in MODULES.items():
        (folder := root / "sys/class/accel" / name / "device").mkdir(parents=True)
        (folder / "device_type").write_text("GAUDI2\n")
        (folder / "module_id").write_text(f"{module}\n")
        (root / "dev/accel" / name).touch()
    return root


@pytest.fixture
def gaudi(host):
    """The environment of a process on that host, with the stand-in for Intel's software."""
    path = [str(Path(__file__).with_name("standin")), os.environ.get("PYTHONPATH")]
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("PT_HPU", "HABANA", "HLS"))
    }
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "STANDIN_ROOT": str(host),
        "OMP_NUM_THREADS": "1",
        "TQDM_DISABLE": "1",
    }


@pytest.fixture
def model(request, tmp_path):
    """A tiny model as transformers runs it, saved in `tmp_path`. Llama, unless parametrised."""
    family, config = getattr(request, "param", ("llama", {}))
    return tiny_model(family, tmp_path, **config)


@pytest.fixture
def check_greedy(model):
    """Generates from prompts, and expects each token to be the choice of transformers."""
    import torch

    def check(llm, prompts, count=6):
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        outputs = llm.generate(prompts, params, use_tqdm=False)
        for prompt, output in zip(prompts, outputs, strict=True):
            tokens = list(output.outputs[0].token_ids)
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
            assert tokens == logits.argmax(-1).tolist()
        return outputs

    return check

"""The Python examples of the README and the docs run, on a tiny model where that will do."""

import contextlib
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from core import plugin, reference
from tests.images.processors import picture, save_processor
from tests.images.towers import tiny_tower_model
from tests.server.running import Server
from tests.support import ROOT, SMOLLM
from tests.weights.test_gguf_files import sentencepiece

ELSEWHERE = ("adding-a-model.md", "adding-an-op.md")
"""tests/models/test_adding_a_model.py installs their examples as plugins."""
NEEDS_TRAINED_MODEL = ("structured-output.md", "tools.md")
"""A random model would not finish its JSON."""
AS_WRITTEN = ("embeddings.md", "training.md")
"""Their published models are small, and the stand-in would not do for them."""
MARKS = dict.fromkeys(NEEDS_TRAINED_MODEL + AS_WRITTEN, pytest.mark.slow)
MARKS["images.md"] = pytest.mark.slow
MARKS["simulated-device.md"] = pytest.mark.simulated


def examples(page):
    """Each is padded to its line, so that a traceback points into the page."""
    text = page.read_text()
    found = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, each.start(1)) + each[1] for each in found]


PAGES = [
    pytest.param(page, id=page.name, marks=MARKS.get(page.name, ()))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if examples(page) and page.name not in ELSEWHERE
]


def surroundings_of_a_backend(monkeypatch):
    """What the excerpts of a plugin take as given. The vendor's device is the host."""
    acme = SimpleNamespace(__version__="1", mem_get_info=lambda: (1, 2), set_device=mock.Mock())
    monkeypatch.setattr(torch, "acme", acme, raising=False)
    names = {name: getattr(each, name) for each in (plugin, reference) for name in each.__all__}
    parts = plugin.Parts(
        rank=plugin.Rank(),
        attention=reference.TorchAttention(),
        generator=plugin.PhiloxGenerator(),
        communicator=None,
    )
    capabilities = plugin.Capabilities(device="cpu", dtypes=("float32",))
    return names | {"acme": acme, "torch": torch, "parts": parts, "capabilities": capabilities}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, stand_in, tmp_path, monkeypatch, request):
    model = request.getfixturevalue("smol_folder") if page.name in NEEDS_TRAINED_MODEL else stand_in
    given = surroundings_of_a_backend(monkeypatch) if page.name == "writing-a-backend.md" else {}
    monkeypatch.chdir(tmp_path)
    if page.name == "images.md":
        tiny_tower_model("idefics3", model := tmp_path / "model")
        save_processor("idefics3", model)
        picture(64, 48).save("photo.jpg")
    for code in examples(page):
        with contextlib.ExitStack() as stack:
            if ":8000" in code:
                flags = model, "--served-model-name", SMOLLM
                server = stack.enter_context(Server(*flags, key=None))
                code = code.replace(":8000", f":{server.port}")
            for name in re.findall(r'"([\w.-]+\.gguf)"', code):
                sentencepiece(tmp_path / name)
            if page.name not in AS_WRITTEN:
                code = re.sub(r'LLM\("[\w.-]+/[\w.-]+"', f"LLM({str(model)!r}", code)
            code = code.replace('device="acme"', 'device="cpu"')
            names = given | {"__name__": "example"}
            exec(compile(code, page, "exec"), names)
            call_what_it_defines(names)
            names.clear()  # An `LLM` ends its processes once it is dropped.


def call_what_it_defines(names):
    if "core_backend" in names:
        assert isinstance(names["core_backend"](), plugin.Backend)
    if "create_worker" in names:
        assert isinstance(names["create_worker"](names["parts"]), reference.TorchWorker)
    if "environment" in names:
        assert names["environment"](plugin.Rank(devices=("3",)))
    if "create_communicator" in names:  # There is no such library, so only the call is checked.
        names["TorchCommunicator"] = mock.create_autospec(reference.TorchCommunicator)
        names["create_communicator"](plugin.Rank())

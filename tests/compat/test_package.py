"""The `vllm` package in compat/, which need not be installed for these tests."""

import ast
import importlib
import importlib.util
import sys

import pytest

import core
from core.testing.models import tiny_model
from tests.lora.adapters import write_adapter
from tests.support import ROOT, run_python
from tests.weights.test_gguf_files import sentencepiece

SOURCE = ROOT / "compat/vllm/src"
PUBLIC = ["core", "core.metrics", "core.sampling_params"]


@pytest.fixture
def vllm(monkeypatch):
    monkeypatch.syspath_prepend(SOURCE)
    return importlib.import_module("vllm")


def test_every_name_resolves_and_none_reaches_into_core(vllm):
    for path, sources in importlib.import_module("vllm._names").MODULES.items():
        module = importlib.import_module(path)
        for source, names in sources.items():
            for name in names.split():
                assert getattr(module, name) is getattr(importlib.import_module(source), name)
                if source.startswith("core"):
                    assert source in PUBLIC and name in sys.modules[source].__all__
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("core"):
                assert node.module == "core" and {a.name for a in node.names} <= {*core.__all__}
    assert vllm.LLM is core.LLM and vllm.lora.request.LoRARequest is core.LoRARequest


@pytest.mark.parametrize(
    ("statement", "error", "name"),
    [
        ("import vllm.model_executor.models", ModuleNotFoundError, "vllm.model_executor"),
        ("from vllm.v1.core import sched", ModuleNotFoundError, "vllm.v1.core"),
        ("from vllm import _custom_ops", ImportError, "vllm._custom_ops"),
        ("from vllm import ModelRegistry", ImportError, "vllm.ModelRegistry"),
        ("from vllm.config import VllmConfig", ImportError, "vllm.config.VllmConfig"),
        ("vllm.ModelRegistry", AttributeError, "vllm.ModelRegistry"),
        ("vllm.utils.network_utils.get_ip()", NotImplementedError, "get_ip"),
        (
            "type('Own', (vllm.distributed.weight_transfer.base.WeightSource,), {})()",
            NotImplementedError,
            "Own",
        ),
    ],
)
def test_what_it_lacks_is_named(vllm, statement, error, name):
    with pytest.raises(error, match=f"^{name} is not provided: .*core's compatibility package"):
        exec(statement, {"vllm": vllm})


def test_probes_get_their_usual_answers(vllm):
    assert importlib.util.find_spec("vllm.platforms") is None
    assert importlib.util.find_spec("vllm.lora.request") is not None
    assert hasattr(vllm, "SamplingParams") and not hasattr(vllm, "ModelRegistry")
    assert "EngineArgs" in dir(vllm) and "EngineArgs" in vllm.__all__
    assert f'version = "{vllm.__version__}"' in (SOURCE.parent / "pyproject.toml").read_text()


def test_importing_it_does_not_import_core():
    done = run_python("-c", "import sys, vllm; print('core' in sys.modules)", path=[SOURCE])
    assert done.stdout == "False\n", done.stderr


def test_langchain_finds_the_sampling_fields_that_it_filters_by(vllm):
    wanted = "n max_tokens top_k top_p temperature presence_penalty stop ignore_eos logprobs"
    assert set(wanted.split()) <= vllm.SamplingParams.__annotations__.keys()


def test_the_command_hands_over_only_what_core_has(vllm, monkeypatch, capsys):
    main = importlib.import_module("vllm._command").main
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "./M", "--port", "-1"])
    with pytest.raises(SystemExit, match="1"):
        main()
    assert "--port '-1'" in capsys.readouterr().err
    monkeypatch.setattr(sys, "argv", ["vllm", "bench", "latency"])
    with pytest.raises(SystemExit, match="It has `vllm serve`"):
        main()


def test_the_tokenizer_and_its_template_are_those_of_the_engine(vllm, smol, smol_folder):
    tokenizer, own = vllm.tokenizers.get_tokenizer(smol_folder), smol.get_tokenizer()
    assert tokenizer.encode("Hello, you") == own.encode("Hello, you")
    resolve = vllm.renderers.hf.resolve_chat_template
    assert resolve(tokenizer, None, None, model_config=None) == own.chat_template
    tokenizer.chat_template = None
    assert resolve(tokenizer, None, None, model_config=None) is None


def test_the_tokenizer_of_an_adapter_and_of_a_gguf_file(smol, smol_folder, tiny_folder, tmp_path):
    write_adapter(tiny_model("llama", tmp_path / "unused"), tmp_path / "adapter", base=smol_folder)
    text = "Hello, you"
    assert core.get_tokenizer(tmp_path / "adapter")(text) == smol.get_tokenizer()(text)
    path = sentencepiece(tmp_path / "model.gguf")
    assert core.get_tokenizer(path)("ab") == core.LLM(path, device="cpu").get_tokenizer()("ab")
    with pytest.raises(ValueError, match="has no tokenizer"):
        core.get_tokenizer(tiny_folder)


@pytest.mark.slow
def test_the_server_module_runs():
    done = run_python("-m", "vllm.entrypoints.openai.api_server", "--port", 1, path=[SOURCE])
    assert done.returncode == 1 and "Name the model" in done.stderr


@pytest.mark.slow
def test_an_image_comes_back_from_its_url_upon_white(vllm):
    from PIL import Image

    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((0, 0), (9, 8, 7, 255))
    utils = vllm.multimodal.utils
    fetched = utils.fetch_image(utils.encode_image_url(image, image_mode=None))
    assert (fetched.mode, fetched.tobytes()) == ("RGB", bytes([9, 8, 7, 255, 255, 255]))


def test_without_core_it_says_where_core_comes_from():
    done = run_python("-S", "-c", "import vllm", env={"PYTHONPATH": str(SOURCE)}, cwd=SOURCE)
    assert "core is not installed. In a clone" in done.stderr

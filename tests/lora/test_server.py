"""Adapters as models of a server and of batch files."""

import asyncio
import contextlib
import json
import shutil

import pytest

from core import SamplingParams
from core.config import EngineConfig
from core.entrypoints.http.app import create_app
from core.entrypoints.openai.batch import BatchRunner, fingerprint
from core.entrypoints.openai.batch_files import Results
from core.entrypoints.serving.options import ServerOptions
from core.entrypoints.serving.service import Service
from core.testing import tiny_model
from tests.lora.adapters import engine, request, write_adapter
from tests.models.oracle import logprobs_of
from tests.server.running import Server

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
CHAT = [{"role": "user", "content": "Hello"}]
GREEDY = SamplingParams(temperature=0, max_tokens=5)


@pytest.fixture(scope="module")
def root(tmp_path_factory, smol_folder):
    """A base model with a tokenizer, and the adapters `a` and `b`."""
    root = tmp_path_factory.mktemp("served")
    model = tiny_model("llama", root / "base", vocab_size=49152, hidden_size=24)
    for seed, name in enumerate("ab"):
        write_adapter(model, root / name, seed, only="layers", lora_alpha=40)
    for path in smol_folder.glob("*token*.json"):
        shutil.copyfile(path, root / "base" / path.name)
    return root


@pytest.fixture(scope="module")
def expected(root):
    """For each model, its completion and its reply."""
    texts, llm = {}, engine(root / "base", enable_lora=True)
    for name in "Mab":
        own = {"lora_request": None if name == "M" else request(root / name)}
        results = llm.generate("Hello", GREEDY, **own) + llm.chat(CHAT, GREEDY, **own)
        texts[name] = [each.outputs[0].text for each in results]
    assert len({text for pair in texts.values() for text in pair}) == 6
    return texts


@pytest.fixture(scope="module")
def served(root):
    second = json.dumps({"name": "b", "path": str(root / "b"), "base_model_name": "alias"})
    flags = "--device cpu --served-model-name M alias --enable-lora --max-loras 1 --lora-modules"
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with Server(root / "base", *flags.split(), f"a={root / 'a'}", second, env=env) as server:
        yield server
        assert "Traceback" not in server.log


def completion(server, model):
    return server.complete("Hello", model=model, max_tokens=5)["choices"][0]["text"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["M", "a", "b"])
def test_model_picks_the_adapter_in_every_protocol(served, expected, model):
    usual, client = {"model": model, "temperature": 0}, served.client
    chat = client.chat.completions.create(messages=CHAT, max_tokens=5, **usual)
    _, response = served.call("/v1/responses", usual | {"input": CHAT, "max_output_tokens": 5})
    _, message = served.call("/v1/messages", usual | {"messages": CHAT, "max_tokens": 5})
    replies = [
        chat.choices[0].message.content,
        response["output"][0]["content"][0]["text"],
        message["content"][0]["text"],
    ]
    assert completion(served, model) == expected[model][0]
    assert {reply.strip() for reply in replies} == {expected[model][1].strip()}
    assert chat.model == response["model"] == message["model"] == model


@pytest.mark.slow
def test_models_lists_them_and_a_path_is_no_model(served, root):
    parents = {each.id: each.parent for each in served.client.models.list()}
    assert parents == {"M": None, "alias": None, "a": "M", "b": "alias"}
    assert served.client.models.retrieve("a").root == str(root / "a")
    status, answer = served.call("/v1/completions", {"model": str(root / "a"), "prompt": "Hi"})
    assert status == 404 and "use M, alias, a, b" in answer["error"]["message"]


@pytest.mark.slow
def test_loading_and_unloading(served, expected, root):
    def load(name, folder, **more):
        return served.call(LOAD, {"lora_name": name, "lora_path": str(root / folder)} | more)[0]

    assert served.call(LOAD, {"lora_name": "new", "lora_path": "."}, key=None)[0] == 401
    assert load("new", "a") == 200 and completion(served, "new") == expected["a"][0]
    assert [load("new", "b"), load("M", "b"), load("new", "base", load_inplace=True)] == [400] * 3
    assert completion(served, "new") == expected["a"][0]
    assert load("new", "b", load_inplace=True) == 200
    assert completion(served, "new") == expected["b"][0]
    assert [served.call(UNLOAD, {"lora_name": "new"})[0] for _ in range(2)] == [200, 404]
    assert served.call("/v1/completions", {"model": "new", "prompt": "Hi"})[0] == 404


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_modules": ["path"]}, "must be NAME=PATH"),
        ({"lora_modules": ['{"name": "a"}']}, "must be NAME=PATH"),
        ({"lora_modules": ["a=x", {"name": "a", "path": "y"}]}, "the same name"),
        ({"allow_runtime_lora_updating": True, "host": "0.0.0.0"}, "needs a key"),
    ],
)
def test_bad_flags(options, message):
    with pytest.raises(ValueError, match=message):
        ServerOptions(**options)


def test_loading_is_off_by_default_and_a_batch_is_tied_to_its_adapters(llama, tmp_path):
    merged = write_adapter(llama.model, tmp_path)
    options = ServerOptions(lora_modules=[f"a={tmp_path}"])
    with pytest.raises(ValueError, match="needs --enable-lora"):
        Service(EngineConfig(model=llama.folder), options)
    config = EngineConfig(model=llama.folder, device="cpu", enable_lora=True)
    with contextlib.closing(Service(config, options, verified=True)) as service:
        assert not {LOAD, UNLOAD} & create_app(service, options).openapi()["paths"].keys()
        body = {"model": "a", "prompt": [5, 6], "temperature": 0, "max_tokens": 5}
        line = {"custom_id": 1, "url": "/v1/completions", "body": body | {"return_token_ids": True}}
        with contextlib.closing(Results(tmp_path / "out.jsonl")) as results:
            asyncio.run(BatchRunner(service, results).run([(1, json.dumps(line).encode())]))
        (choice,) = json.loads(results.path.read_text())["response"]["body"]["choices"]
        tokens = choice["token_ids"]
        assert tokens == logprobs_of(merged, [5, 6, *tokens[:-1]], 1).argmax(-1).tolist()
        before = fingerprint(service)
        write_adapter(llama.model, tmp_path, seed=1)
        assert fingerprint(service) != before

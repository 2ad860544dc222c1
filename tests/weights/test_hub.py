"""The real Hub client against a stand-in for the Hub, on loopback."""

import functools
import hashlib
import io
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import huggingface_hub
import pytest
import safetensors.torch
import torch

from core import LLM
from tests.weights.gguf_files import smallest_llama

COMMITS = {"main": "a" * 40, "old": "b" * 40}
ROUTE = re.compile(
    r"(?:/api/models)?/(?P<name>\w+/\w+)"
    r"(?:/(?P<verb>revision|tree|resolve)/(?P<revision>\w+)(?:/(?P<file>.+))?)?"
)


class Hub(BaseHTTPRequestHandler):
    """Serves some/open and some/gated. As on the Hub, anyone may list a gated model's files."""

    def do_GET(self):
        route = ROUTE.fullmatch(urlparse(self.path).path)
        if not route or route["name"] not in ("some/open", "some/gated"):
            return self.refuse(401, "RepoNotFound")
        commit = COMMITS.get(route["revision"] or "main", route["revision"])
        if route["verb"] == "resolve" and commit == self.server.unlisted:
            files = self.server.commits[COMMITS["main"]]
        elif (files := self.server.commits.get(commit)) is None:
            return self.refuse(404, "RevisionNotFound")
        if route["verb"] == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if route["verb"] != "resolve":
            siblings = [{"rfilename": name} for name in files]
            if route["revision"] != commit:
                commit = self.server.announced or commit
            about = {"id": route["name"], "sha": commit, "siblings": siblings}
            return self.reply(200, json.dumps(about).encode())
        if self.headers["Authorization"] == "Bearer narrow":
            return self.refuse(403, "Forbidden")
        if route["name"] == "some/gated" and self.headers["Authorization"] != "Bearer letmein":
            return self.refuse(401, "GatedRepo")
        self.server.fetched.add(route["file"])
        data = files[route["file"]]
        return self.reply(200, data, {"X-Repo-Commit": commit, "ETag": f'"{digest(data)}"'})

    do_HEAD = do_GET

    def refuse(self, status, code):
        self.reply(status, b"{}", {"X-Error-Code": code})

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


def only(address):
    """Keeps the client from any other host, whatever it makes of `endpoint`."""

    def resolve(host, port, *_, **__):
        assert (host, port) == address, f"The Hub client tried to reach {host}:{port}"
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", address)]

    return resolve


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    """`hub.load(name)` makes an LLM. The branch "old" has a context of 64."""
    files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
    files |= {"pytorch_model.bin": b"unwanted", "original/config.json": b"unwanted"}
    old = json.loads(files["config.json"]) | {"max_position_embeddings": 64}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, server.announced, server.unlisted = set(), None, None
        server.commits = {
            COMMITS["main"]: files,
            COMMITS["old"]: files | {"config.json": json.dumps(old).encode()},
        }
        server.load = functools.partial(LLM, device="cpu", download_dir=tmp_path, hf_token=False)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name in "snapshot_download", "hf_hub_download":
            download = functools.partial(getattr(huggingface_hub, name), endpoint=endpoint)
            monkeypatch.setattr(huggingface_hub, name, download)
        listing = huggingface_hub.HfApi(endpoint=endpoint).list_repo_files
        monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
        # A connection that an earlier test left open would not be resolved again.
        getattr(huggingface_hub, "close_session", lambda: None)()
        monkeypatch.setattr(socket, "getaddrinfo", only(server.server_address))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def go_offline(monkeypatch):
    download = functools.partial(huggingface_hub.snapshot_download, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


def context(llm):
    return llm.llm_engine.model_config.max_model_len


def test_the_commits_are_known_so_that_a_replica_can_restart_on_them(hub, tiny_folder, smol_folder):
    def commits(name, **options):
        return hub.load(name, **options)._model.commits

    main, old = COMMITS["main"], COMMITS["old"]
    assert commits(tiny_folder) == {}
    assert commits("some/open", revision="old") == {"revision": old}
    hub.commits[main] |= {path.name: path.read_bytes() for path in smol_folder.glob("tokenizer*")}
    assert commits(tiny_folder, tokenizer="some/open") == {"tokenizer_revision": main}
    apart = {"revision": "old", "tokenizer_revision": "main"}
    assert commits("some/open", **apart) == {"revision": old, "tokenizer_revision": main}


def test_revisions_in_one_format_and_then_offline(hub, monkeypatch):
    assert context(hub.load("some/open")) == 1024
    assert context(hub.load("some/open", revision="old")) == 64
    assert hub.fetched == {"config.json", "generation_config.json", "model.safetensors"}
    go_offline(monkeypatch)
    assert context(hub.load("some/open")) == 1024
    assert context(hub.load("some/open", revision="old")) == 64
    with pytest.raises(ValueError, match=r"'some/gated'.*has not been downloaded.*HF_HUB_OFFLINE"):
        hub.load("some/gated")


def test_a_mirror_that_announces_a_commit_which_it_lacks(hub, monkeypatch, caplog):
    hub.announced = "c" * 40
    assert hub.load("some/open")._model.commits == {"revision": COMMITS["main"]}
    assert f"Using {COMMITS['main']}" in caplog.text
    with pytest.raises(ValueError, match="has no revision 'ccc"):
        hub.load("some/open", revision=hub.announced)
    go_offline(monkeypatch)
    assert context(hub.load("some/open")) == 1024


def test_a_mirror_that_serves_a_commit_which_it_cannot_list(hub, monkeypatch):
    hub.announced = hub.unlisted = "c" * 40
    assert context(hub.load("some/open")) == 1024
    go_offline(monkeypatch)
    assert context(hub.load("some/open")) == 1024


def test_dummy_weights_download_none_and_a_later_offline_load_says_so(hub, monkeypatch):
    hub.load("some/open", load_format="dummy")
    assert "model.safetensors" not in hub.fetched
    go_offline(monkeypatch)
    with pytest.raises(ValueError, match="downloaded"):
        hub.load("some/open")


def test_offline_a_cache_with_only_what_another_engine_read(hub, tmp_path, monkeypatch):
    hub.commits[COMMITS["main"]] |= dict.fromkeys(["LICENSE.txt", "vocab.json"], b"unread")
    read = ["config.json", "generation_config.json", "model.safetensors"]
    options = {"cache_dir": tmp_path, "allow_patterns": read, "token": "letmein"}
    huggingface_hub.snapshot_download("some/gated", **options)
    assert context(hub.load("some/gated")) == 1024
    go_offline(monkeypatch)
    assert context(hub.load("some/gated")) == 1024


def test_offline_shards_that_another_engine_cached_without_their_index(hub, tmp_path, monkeypatch):
    files = hub.commits[COMMITS["main"]]
    tensors = list(safetensors.torch.load(files.pop("model.safetensors")).items())
    del files["pytorch_model.bin"]
    for number, part in enumerate([tensors[:5], tensors[5:]], 1):
        torch.save(dict(part), shard := io.BytesIO())
        files[f"pytorch_model-{number:05}-of-00002.bin"] = shard.getvalue()
    read = ["config.json", "generation_config.json", "pytorch_model-*.bin"]
    huggingface_hub.snapshot_download("some/open", cache_dir=tmp_path, allow_patterns=read)
    go_offline(monkeypatch)
    assert context(hub.load("some/open")) == 1024


def test_a_template_for_tools_in_a_file_of_its_own(hub, smol_folder):
    files = hub.commits[COMMITS["main"]]
    files |= {path.name: path.read_bytes() for path in smol_folder.glob("tokenizer*")}
    files["additional_chat_templates/tool_use.jinja"] = b"{{ tools }}"
    assert hub.load("some/open")._model.tokenizer.chat_template["tool_use"] == "{{ tools }}"


def test_weights_beside_a_stale_index_or_under_another_name(hub):
    stale = json.dumps({"weight_map": {"a": "model-1.safetensors"}}).encode()
    hub.commits[COMMITS["main"]]["model.safetensors.index.json"] = stale
    assert context(hub.load("some/open")) == 1024
    old = hub.commits[COMMITS["old"]]
    old["mine.safetensors"] = old.pop("model.safetensors")
    del old["pytorch_model.bin"]
    assert context(hub.load("some/open", revision="old")) == 64


def test_a_gated_model_needs_its_token(hub):
    with pytest.raises(ValueError, match=r"'some/gated' is a gated model.*hf_token"):
        hub.load("some/gated")
    with pytest.raises(ValueError, match=r"refused access to 'some/gated'.*hf_token"):
        hub.load("some/gated", hf_token="narrow")
    assert context(hub.load("some/gated", hf_token="letmein")) == 1024


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("some/typo", None, "'some/typo' is neither a folder nor a model"),
        ("some/open", "typo", "has no revision 'typo'"),
    ],
)
def test_what_is_missing_is_named(name, revision, message, hub):
    with pytest.raises(ValueError, match=message):
        hub.load(name, revision=revision)


def test_one_gguf_model_of_many_is_downloaded(hub, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("gguf")
    smallest_llama(folder / "m-Q8_0.gguf", {"llama.context_length": 48})
    smallest_llama(folder / "m-f16.gguf", split_max_tensors=6)
    parts = {f"F16/{path.name}": path.read_bytes() for path in folder.glob("*-of-*")}
    hub.commits[COMMITS["main"]] = parts | {
        "m-Q8_0.gguf": (folder / "m-Q8_0.gguf").read_bytes(),
        **dict.fromkeys(["m-BF16.gguf", "mmproj-F16.gguf", "README.txt"], b"unwanted"),
        **dict.fromkeys(["a-Q4_0.gguf", "b-Q4_0.gguf"], b"unwanted"),
    }
    with pytest.raises(ValueError, match="several GGUF models"):
        hub.load("some/open:Q4_0")
    assert context(hub.load("some/open:F16")) == 64
    assert context(hub.load("some/open/m-Q8_0.gguf")) == 48
    assert hub.fetched == {*parts, "m-Q8_0.gguf"}
    with pytest.raises(ValueError, match="no GGUF file for 'Q5_K_M'"):
        hub.load("some/open:Q5_K_M")
    with pytest.raises(ValueError, match="add its quantisation to the name"):
        hub.load("some/open")
    go_offline(monkeypatch)
    assert context(hub.load("some/open:q8_0")) == 48
    assert context(hub.load(f"some/open/{min(parts)}")) == 64

"""Whatever happens to the cache or its disk, a model opens as it would without one."""

import errno
import random
import resource
import tempfile
from pathlib import Path

import pytest

from core.config import EngineConfig
from core.loader.model_info import load_model_info
from core.utils import disk_cache
from tests.files.fuzzing import spliced
from tests.support import run_python
from tests.weights.test_gguf_files import sentencepiece


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def start(tmp_path, folder):
    """Loads a model that fills the cache with a config and a tokenizer."""
    path = sentencepiece(tmp_path / "m.gguf")

    def start():
        model = load_model_info(EngineConfig(model=path))
        tokens = model.tokenizer.encode("abc abé", add_special_tokens=True)
        prompt = model.tokenizer.apply_template([{"role": "user", "content": "a"}])
        return tokens, prompt, model.eos_token, model.max_model_len, model.vocab_size

    return start


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_cache_that_cannot_be_written(start, folder, monkeypatch):
    expected = start()
    assert {path.parent.name for path in entries(folder)} == {"configs", "tokenizers"}
    for path in entries(folder):  # Unlike a mode, these stop root too.
        path.unlink()
        path.mkdir()
    assert start() == expected
    (file := folder / "file").touch()
    monkeypatch.setenv("CORE_CACHE_DIR", str(file))
    assert start() == expected and entries(folder) == [file]


def test_a_damaged_entry_is_never_believed(folder):
    disk_cache.put("kernels", "key", value := {"passed": False, "reason": "off by 0.25"})
    (path,), rng = entries(folder), random.Random(0)
    sound = path.read_bytes()
    assert disk_cache.get("kernels", "key") == value
    for _ in range(100):
        path.write_bytes(data := spliced(rng, sound))
        assert disk_cache.get("kernels", "key") == (value if data == sound else {})


def test_a_changed_digit_in_the_cache_changes_no_start(start, folder):
    expected = start()
    assert any(b": 64" in path.read_bytes() for path in entries(folder))
    for path in entries(folder):
        path.write_bytes(path.read_bytes().replace(b": 64", b": 32"))
    assert start() == expected


def test_a_write_that_fails_half_way_leaves_nothing(folder):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        disk_cache.put("kernels", "key", {"reason": "x" * 1000})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert disk_cache.get("kernels", "key") == {} and not entries(folder)


def test_a_full_disk_that_also_holds_the_temporary_folder(start, tmp_path, monkeypatch):
    expected, real_open = start(), Path.open

    def full(path, mode="r", *arguments, **options):
        if "w" in mode and tmp_path in path.parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *arguments, **options)

    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(Path, "open", full)
    assert start() == expected and not entries(tmp_path / "empty")


WRITERS = """
import os
from core.utils import disk_cache

child = os.fork()
for turn in range(40):
    disk_cache.put("kernels", "key", {"text": "ab"[not child] * (100_000 - turn)})
    assert len(set(disk_cache.get("kernels", "key")["text"])) == 1
assert not child or os.waitpid(child, 0)[1] == 0
"""


def test_two_processes_that_fill_one_entry_only_ever_see_it_whole(folder):
    run = run_python("-c", WRITERS)
    assert run.returncode == 0, run.stderr
    assert len(entries(folder)) == 1

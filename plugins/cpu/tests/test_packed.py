"""The cache of packed weights never changes a result, and losing or damaging it only costs time."""

import errno
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import core.models as f
from core import LLM, SamplingParams
from core.plugin import Weight
from core.testing import Chunk, Harness, tiny_model
from core_plugin_cpu import native, options, packed
from core_plugin_cpu.worker import CpuWorker


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(packed, "MIN_PARAMETERS", 0)
    return tmp_path / "cache/cpu"


@pytest.fixture
def model(tmp_path):
    tiny_model("llama", tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def start(cache, model, monkeypatch):
    """Gives the model's outputs, and whether any weight had to be packed."""
    calls, call = [], native.Engine.call
    monkeypatch.setattr(native.Engine, "call", lambda *a: calls.append(a[1]) or call(*a))

    def start(**options):
        calls.clear()
        llm = LLM(model, device="cpu", **{"dtype": "bfloat16"} | options)
        params = SamplingParams(temperature=0, max_tokens=3, logprobs=5, ignore_eos=True)
        return llm.generate([5, 6, 7], params)[0].outputs, "cpu_pack" in calls

    return start


def test_each_format_is_packed_once(start, cache):
    formats = [{}, {"dtype": "float32"}, {"quantization": "int8"}, {"quantization": "int4"}]
    first = [start(**options) for options in formats]
    assert all(packs for _, packs in first)
    assert [start(**options) for options in formats] == [(outputs, False) for outputs, _ in first]
    assert len(list(cache.iterdir())) == len(formats)


def test_a_checkpoint_that_is_changed_in_place_is_packed_again(start, model):
    before, _ = start()
    path = model / "model.safetensors"
    status, data = path.stat(), np.fromfile(path, np.uint8)
    weights = data[8 + int(data[:8].view("<u8")[0]) :].view("<f4")
    weights *= 1.5
    data.tofile(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # As `cp -p` would.
    after, packs = start()
    assert packs and after != before


def test_a_change_that_leaves_the_files_times_alone_is_seen(start, model):
    data = np.memmap(model / "model.safetensors", np.uint8, "r+")
    weights = data[8 + int(data[:8].view("<u8")[0]) :].view("<f4")
    weights *= 1.5  # Only the first write to a page sets the times.
    before, _ = start()
    weights[2000:3000] *= 1.5  # Nowhere near the start of a tensor.
    after, packs = start()
    assert packs and after != before


def test_another_version_of_core_packs_again(start, monkeypatch):
    outputs, _ = start()
    monkeypatch.setattr("core.weights.weight.__version__", "later")
    assert start() == (outputs, True)


def test_any_damage_is_noticed_and_mended(start, cache):
    outputs, _ = start()
    [path] = cache.iterdir()
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    damaged = [b"", whole[:7], whole[:-1], whole[: len(whole) // 2], bytes(len(whole))]
    for at in [0, 7, 8, len(whole) - 1, *rng.integers(len(whole), size=8)]:
        damaged.append(whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :])
    for data in damaged:
        path.unlink()
        path.write_bytes(data)
        assert start() == (outputs, True)
        assert path.read_bytes() == whole


def test_a_full_disk_leaves_nothing_behind(start, cache, caplog):
    caplog.set_level("INFO", packed.__name__)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    assert handler == signal.SIG_IGN  # As Python sets it, so the write fails instead.
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        outputs, _ = start()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.strerror(errno.EFBIG) in caplog.text and not list(cache.iterdir())
    assert start() == (outputs, True)


def test_an_unwritable_folder_means_packing_at_every_start(start, cache):
    cache.parent.touch()
    outputs, _ = start()
    assert start() == (outputs, True)


def test_several_engines_fill_the_cache_at_once(start, cache):
    with ThreadPoolExecutor(3) as pool:
        results = [future.result()[0] for future in [pool.submit(start) for _ in range(3)]]
    assert len(list(cache.iterdir())) == 1
    assert [start()] * 3 == [(outputs, False) for outputs in results]


def test_the_least_recently_used_files_are_evicted(start, cache):
    cache.mkdir(parents=True)
    for age, name in enumerate(["new.packed", "killed.partial", "old.packed"]):
        with (cache / name).open("wb") as file:
            file.truncate(options.cache_bytes() * 2 // 3)  # Sparse.
        os.utime(cache / name, (0, 1000 - age))
    start()
    assert [path.name for path in cache.iterdir() if len(path.stem) < 32] == ["new.packed"]


def test_the_cache_can_be_turned_off(start, cache, monkeypatch):
    monkeypatch.setenv("CORE_CPU_CACHE_GIB", "0")
    assert start()[1] and not cache.exists()
    monkeypatch.setenv("CORE_CPU_CACHE_GIB", "much")
    with pytest.raises(ValueError, match="CORE_CPU_CACHE_GIB=much"):
        start()


def test_weights_in_memory_stay_out_of_the_cache(start, cache, model, new_worker, monkeypatch):
    calls, call = [], native.Engine.call
    monkeypatch.setattr(native.Engine, "call", lambda *a: calls.append(a[1]) or call(*a))
    graphs, load = [], CpuWorker.load
    monkeypatch.setattr(CpuWorker, "load", lambda *a: graphs.append(a[1]) or load(*a))
    start()
    stored = next(node.op.weight for node in graphs[0].nodes if node.op.name == "linear")
    trained = Weight.holding("trained", -stored.read_float32())

    def loaded(matrix, value):
        calls.clear()
        table = Weight.from_array("positions", np.full((9, stored.shape[1]), value))
        harness = Harness(new_worker(), f.linear(f.embed_positions(table), matrix), context=9)
        return harness, harness.values([Chunk([0], [1])]), calls.count("cpu_pack")

    _, first, packs = loaded(stored, 1)
    files = {path: path.read_bytes() for path in cache.iterdir()}
    mapped, doubled, later_packs = loaded(stored, 2)
    assert (packs, later_packs) == (2, 1)
    np.testing.assert_array_equal(doubled, 2 * first)

    assert mapped.replace_weights({stored: trained})
    np.testing.assert_array_equal(mapped.values([Chunk([0], [1])]), -doubled)
    np.testing.assert_array_equal(loaded(trained, 2)[1], -doubled)
    assert files == {path: path.read_bytes() for path in cache.iterdir()}

"""The variables that users set, and what a failure of the compiler says."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from core.plugin import BackendError, Batch, Memory, cache_folder
from core_plugin_neuron import compiler
from core_plugin_neuron.capabilities import BATCH, DECODE, PREFILL, capabilities


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    kept = {name: value for name, value in os.environ.items() if "NEURON" not in name}
    monkeypatch.setattr(os, "environ", kept)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_buckets_are_read_after_the_import():
    assert capabilities().buckets.default_max_model_len == 8192
    os.environ.update({PREFILL: "128,512,16384", DECODE: " 16384, 64,64", BATCH: "4"})
    caps = capabilities()
    assert caps.buckets.prefill_tokens == caps.buckets.prefill_context == (128, 512, 16384)
    assert (caps.buckets.decode_context, caps.buckets.decode_sequences) == ((64, 16384), (4,))
    assert caps.buckets.default_max_model_len is None
    assert caps.default_max_num_batched_tokens == 512


@pytest.mark.parametrize(
    ("given", "chunks", "longest"),
    [
        ("4096", (512, 4096), 512),
        ("16,8192", (16, 512, 8192), 512),
        ("1024,4096", (1024, 4096), 1024),
        ("100,30", (30, 100), 100),
    ],
)
def test_long_prompts_are_cut_into_chunks_that_fill_a_bucket(given, chunks, longest):
    os.environ[PREFILL] = given
    caps = capabilities()
    assert (caps.buckets.prefill_tokens, caps.default_max_num_batched_tokens) == (chunks, longest)


def test_short_prompt_buckets_do_not_limit_the_context():
    os.environ[PREFILL] = "128,512"
    buckets = capabilities().buckets
    assert (buckets.default_max_model_len, buckets.prefill_context[-1]) == (512, 131072)
    os.environ[DECODE] = "256,2048"
    buckets = capabilities().buckets
    assert (buckets.default_max_model_len, buckets.prefill_context) == (None, (128, 512, 2048))


@pytest.mark.parametrize("variable", [PREFILL, DECODE, BATCH])
@pytest.mark.parametrize("value", ["128;512", "0", "128,-1", "1.5", "auto"])
def test_bad_buckets_are_refused_by_name(variable, value):
    os.environ[variable] = value
    with pytest.raises(ValueError, match=f"{variable} is '{value}'; it must be positive integers"):
        capabilities()


def test_the_users_flags_and_cache_are_kept():
    os.environ.update(NEURON_CC_FLAGS="-O3 --auto-cast matmult", NEURON_LOGICAL_NC_CONFIG="1")
    for _ in range(2):  # The flags are part of the cache's key, so a second engine must add none.
        compiler.configure()
        assert os.environ["NEURON_CC_FLAGS"] == (
            "-O3 --auto-cast matmult --model-type=transformer --enable-saturate-infinity "
            "--retry_failed_compilation --logical-nc-config=1"
        )
    assert os.environ["NEURON_COMPILE_CACHE_URL"] == str(cache_folder() / "neuron")
    os.environ["NEURON_COMPILE_CACHE_URL"] = "/mnt/shared"
    compiler.configure()
    assert os.environ["NEURON_COMPILE_CACHE_URL"] == "/mnt/shared"


def prefill():
    zeros = np.zeros(512, np.int32)
    return Batch(zeros, zeros[:2], zeros[:1], zeros[None, :32], 32)


@pytest.mark.parametrize(
    ("said", "advice"),
    [
        ("[NCC_EVRF009] Size of tensors exceeds HBM limit", "lower kv_cache_memory_bytes"),
        ("[NCC_EBVF030] Instructions exceed the limit", "lower max_num_batched_tokens"),
        ("Killed", "give the host more memory"),
    ],
)
def test_the_advice_fits_the_failure(said, advice):
    with pytest.raises(BackendError) as raised, compiler.explained(prefill()):
        raise subprocess.CalledProcessError(70, ["neuronx-cc"], stderr=said)
    first, log, _, last = str(raised.value).splitlines()
    assert first.endswith(f"the prefill bucket of 512 tokens and a context of 1024: {said}")
    assert Path(log.removeprefix("Its log: ")).read_text() == said
    assert advice in last


def test_a_compiler_that_does_not_run_is_named_before_any_bucket():
    with pytest.raises(BackendError, match="`neuronx-cc --version`"), compiler.explained():
        raise RuntimeError("RunNeuronCCImpl: FileNotFoundError: 'neuronx-cc'")


def test_other_errors_are_not_blamed_on_the_compiler():
    error = RuntimeError("RESOURCE_EXHAUSTED: out of memory")
    with pytest.raises(RuntimeError) as raised, compiler.explained(prefill()):
        raise error
    assert raised.value is error


def test_contexts_are_summed_unless_the_variable_gives_each_sequences():
    assert capabilities().buckets.summed_context
    os.environ[DECODE] = "256,2048"
    assert not capabilities().buckets.summed_context


@pytest.mark.parametrize(("given", "used"), [("-g", "-g --optlevel=1"), ("-O3", "-O3")])
def test_a_level_is_chosen_for_each_graph_unless_the_user_has_one(given, used):
    os.environ[compiler.FLAGS] = given
    with compiler.optimised_for(prefill()):
        assert os.environ[compiler.FLAGS] == used
    assert os.environ[compiler.FLAGS] == given


@pytest.mark.parametrize(
    ("cores", "gib", "ranks", "jobs"),
    [(4, 6, 2, 1), (32, 100, 2, 6), (6, 700, 2, 3), (192, 700, 1, 8)],
)
def test_the_compilers_fit_the_hosts_cores_and_memory(cores, gib, ranks, jobs, monkeypatch):
    monkeypatch.setattr(compiler, "host_cores", lambda: cores)
    monkeypatch.setattr(compiler, "host_memory", lambda: Memory(total=gib << 30, free=gib << 30))
    assert compiler.jobs(ranks) == jobs
    os.environ[compiler.JOBS] = "0"
    with pytest.raises(ValueError, match="CORE_NEURON_COMPILE_JOBS is '0'"):
        compiler.jobs(ranks)

"""What a file that is quantised already means for precision and memory."""

from dataclasses import replace

import pytest

from core.config import EngineConfig
from core.executor.discovery import open_device
from core.executor.memory import Pool, check_weights_fit
from core.executor.negotiate import resolve_settings
from core.loader.model_info import load_model_info
from core.plugin import Capabilities, Embed, Graph, Memory, Node
from core.testing import Harness
from tests.weights.gguf_files import random_blocks, smallest_llama
from tests.weights.gguf_matrices import gguf_matrix


def test_it_need_fit_only_as_the_worker_holds_it(tmp_path):
    table = {"token_embd.weight": (random_blocks("Q4_0", (100_000, 32)), "Q4_0")}
    path = smallest_llama(tmp_path / "m.gguf", tensors=table)
    config = EngineConfig(model=path, quantization="gguf", load_format="gguf")
    graph = load_model_info(config).graph
    expands = Capabilities(dtypes=("bfloat16", "float32"))
    keeps = replace(expands, keeps_quantized=True)
    settings = resolve_settings(config, graph, 64, expands)
    assert settings.dtype == "bfloat16"

    def check(capabilities, free):
        check_weights_fit(
            config, [graph], settings, capabilities, Pool(Memory(total=1 << 30, free=free))
        )

    check(keeps, 2 << 20)
    with pytest.raises(ValueError, match=r"take 1\.7 MiB in their quantised formats"):
        check(keeps, 1 << 20)
    with pytest.raises(ValueError, match=r"take 6\.1 MiB in bfloat16"):
        check(expands, 2 << 20)
    settings = replace(settings, quantization="int4")
    with pytest.raises(ValueError, match=r"take 1\.5 MiB in int4"):
        check(keeps, 1 << 20)


@pytest.mark.parametrize(
    ("kind", "options", "declared", "expected"),
    [
        ("Q4_0", {}, ("float16",), "float16"),
        ("Q4_0", {}, (), "auto"),
        ("Q4_0", {"dtype": "float32"}, ("float16",), "auto"),
        ("Q4_0", {"kv_cache_dtype": "int8"}, ("float16", "int8"), "int8"),
        (None, {}, ("float16",), "auto"),
    ],
)
def test_its_kv_cache_is_in_float16_by_default(tmp_path, kind, options, declared, expected):
    table = {"token_embd.weight": (random_blocks(kind, (100, 32)), kind)} if kind else {}
    config = EngineConfig(model=smallest_llama(tmp_path / "m.gguf", tensors=table), **options)
    capabilities = Capabilities(dtypes=("float32",), kv_cache_dtypes=declared)
    settings = resolve_settings(config, load_model_info(config).graph, 64, capabilities)
    assert (settings.dtype, settings.kv_cache_dtype) == ("float32", expected)


@pytest.mark.parametrize("kind", ["IQ1_S", "IQ2_XS", "IQ3_XXS", "Q2_K", "Q3_K"])
def test_a_low_bit_file_must_fit_as_it_is_unpacked(tmp_path, kind):
    weight = gguf_matrix(tmp_path, kind, (128, 1024))[0]
    outputs = [Node(Embed(w, "token"), (), 1024, False) for w in (weight, weight.rows(0, 64))]
    workers = [open_device("cpu")[1] for _ in outputs]
    whole, half = map(Harness, workers, outputs)
    needed = 2 * (whole.footprint.fixed - half.footprint.fixed)

    def check(free):
        pool = Pool(Memory(total=1 << 30, free=int(free)))
        config, graphs = EngineConfig(model="m"), [Graph.ending_at(outputs[0])]
        check_weights_fit(config, graphs, whole.settings, workers[0].capabilities(), pool)

    check(1.01 * needed)
    with pytest.raises(ValueError, match="Too little memory"):
        check(0.99 * needed)

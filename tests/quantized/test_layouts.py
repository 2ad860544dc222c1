"""The values of a single quantised matrix, however it is cut and read."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from core.weights import weight as weights
from core.weights.quantized import dequantize
from core.weights.safetensors import read_contents
from core.weights.weight import cut, fingerprints
from tests.quantized.checkpoints import lone_module, opened
from tests.quantized.formats import FORMATS, MXFP4, gptq_config

MATRIX = torch.randn(200, 160, generator=torch.Generator().manual_seed(0))
ALL = FORMATS | {"mxfp4": MXFP4}
MAKERS = {
    "autogptq-4": gptq_config(sym=False),
    "autogptq-8": gptq_config(sym=False, bits=8),
    "gptqmodel": gptq_config(sym=False, meta={"quantizer": ["gptqmodel:5.0.0"]}),
    "autoawq": FORMATS["awq"].config,
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
"""makers.safetensors has a random [32, 64] matrix as packed by AutoGPTQ 0.7.1, AutoAWQ 0.2.7 and
ModelOpt 0.49, and every third row as each unpacks it. For "gptqmodel" it has the rows that were
packed, whose zeros, some of them 0, then went through GPTQModel 7.7's conversion from v2 to v1.
"""


def saved(name, folder):
    values, tensors = ALL[name].quantize(MATRIX)
    if name == "mxfp4":
        tensors = {f"weight_{leaf}": each for leaf, each in tensors.items()}
    lone_module(folder, tensors, ALL[name].config, ALL[name].file)
    return (opened(folder) / "m").weight(*MATRIX.shape), values.numpy()


@pytest.mark.parametrize("maker", MAKERS)
def test_what_its_maker_packs_is_read_as_its_maker_unpacks_it(maker, tmp_path):
    data = load_file(Path(__file__).with_name("makers.safetensors"))
    stem = f"{maker}/m."
    tensors = {name.removeprefix(stem): data[name] for name in data if name.startswith(stem)}
    weight = (opened(lone_module(tmp_path, tensors, MAKERS[maker])) / "m").weight(32, 64)
    np.testing.assert_allclose(weight.read()[::3], data[f"{maker}/expected"], rtol=1e-6)


@pytest.mark.parametrize("name", ALL)
def test_every_cut_in_strips_and_bands(name, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "STRIP_ELEMENTS", 1)
    monkeypatch.setattr(weights, "STRIPS_IN_BAND", 2)
    weight, values = saved(name, tmp_path)
    weight, padded = pickle.loads(pickle.dumps(weight)), np.pad(values, ((0, 200), (0, 64)))
    for rows in range(200), range(37, 43), range(13, 400):
        for columns in range(160), range(48, 144), range(128, 192), range(3, 10):
            part, expected = cut(cut(weight, 0, rows), 1, columns), padded[np.ix_(rows, columns)]
            strips = [strip for _, strip in part.strips()]
            np.testing.assert_allclose(np.vstack([s.read() for s in strips]), expected, rtol=1e-6)
            assert (part.encoding is None) == (len(columns) == 7)
            if part.encoding:
                found = [dequantize(strip.read_quantized(), part.encoding) for strip in strips]
                assert np.array_equal(np.vstack(found), part.read())
    odd = weight.take(range(199, 0, -2))
    assert np.array_equal(dequantize(odd.read_quantized(), odd.encoding), weight.read()[199::-2])
    assert np.array_equal(weight.transposed().read(), weight.read().T)


@pytest.mark.parametrize("name", ALL)
def test_the_encoding_tells_the_truth(name, tmp_path):
    weight, _ = saved(name, tmp_path)
    encoding, numbers = weight.encoding, weight.read_quantized()
    scales = torch.from_numpy(numbers.scales)
    assert torch.equal(scales.to(getattr(torch, encoding.scale_dtype)).float(), scales)
    assert encoding.has_zeros == (numbers.zeros is not None)
    assert encoding.has_row_scales == (numbers.row_scales is not None)
    half = 1 << encoding.bits - 1
    assert set(numbers.integers.flat) <= set(encoding.levels or range(-half, half))
    assert not (name == "gptq" and encoding.has_zeros), "Symmetric zeros need no work"


@pytest.mark.parametrize("name", ["gptq-v2", "awq", "fp8-block", "nvfp4", "mxfp4"])
def test_a_fingerprint_covers_every_tensor_that_the_values_depend_on(name, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "stamp", lambda path: 0)
    weight, _ = saved(name, tmp_path)
    path, changes = tmp_path / "model.safetensors", 0
    data, values, key = path.read_bytes(), weight.read(), fingerprints([weight])
    for stored in read_contents(path).values():
        changed = bytearray(data)
        changed[stored.offset] ^= 1
        path.write_bytes(changed)
        if not np.array_equal(weight.read(), values):
            changes += 1
            assert fingerprints([weight]) != key
    assert changes >= 2

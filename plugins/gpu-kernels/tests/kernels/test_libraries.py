"""A vendor's attention is used only if it is installed, suits the model and passes its check.

The stand-ins take the leading arguments of the real functions, in their order, and compute what
those document.
"""

import sys
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest
import torch

from core.plugin import Attention, Graph, Node, Settings
from core.reference import check_attention
from core.testing import table
from core_gpu_kernels.attention import AITER, FLASH_ATTENTION_2, FLASH_ATTENTION_3, PagedAttention

pytestmark = pytest.mark.slow

OP = Attention(2, 1, 8, 0.4, window=4096, soft_cap=3.0)
SETTINGS = Settings(
    dtype="float16",
    block_size=256,
    max_model_len=40,
    max_num_seqs=4,
    max_num_batched_tokens=64,
    max_scored_rows=4,
)


def paged(q, k, v, starts, longest, lengths, table, scale, causal, window, cap, fault=None):
    assert q.dtype == torch.float16 and causal and longest >= starts.diff().max()
    assert starts.dtype == lengths.dtype == table.dtype == torch.int32
    out = torch.full_like(q, torch.nan)
    for start, stop, length, blocks in zip(starts, starts[1:], lengths, table, strict=False):
        keys, values = (x[blocks].flatten(0, 1).float() for x in (k, v))
        if fault != "reads unwritten slots":
            keys, values = keys[:length], values[:length]
        keys, values = (x.repeat_interleave(q.shape[1] // k.shape[2], 1) for x in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", q[start:stop].float(), keys) * scale
        if cap and fault != "ignores the cap":
            scores = cap * torch.tanh(scores / cap)
        behind = torch.arange(length - (stop - start), length)[:, None] - torch.arange(len(keys))
        reach = window[0] + (fault == "sees one key more") if window[0] >= 0 else length
        scores.masked_fill_((behind < 0) | (behind > reach), -torch.inf)
        out[start:stop] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
    return out


def stand_ins(calls, fault=None):
    def run(*args):
        calls.append(args)
        if fault == "raises":
            raise RuntimeError("no kernel image is available")
        return paged(*args, fault)

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q,
        softmax_scale, causal=False, window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        sequences = cu_seqlens_q, max_seqlen_q, cache_seqlens, page_table
        return run(q, k_cache, v_cache, *sequences, softmax_scale, causal, window_size, softcap)

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *,
        softmax_scale, causal=False, window_size=(-1, -1), softcap=0.0, block_table=None,
    ):  # fmt: skip
        lengths = cu_seqlens_k.diff()
        assert k.shape[1] % 256 == 0 and max_seqlen_k >= lengths.max()
        sequences = cu_seqlens_q, max_seqlen_q, lengths, block_table
        return run(q, k, v, *sequences, softmax_scale, causal, window_size, softcap)

    def unified_attention(
        q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal,
        window_size, block_table, softcap, q_descale, k_descale, v_descale,
    ):  # fmt: skip
        assert max_seqlen_k >= seqused_k.max() and q_descale is k_descale is v_descale is None
        sequences = cu_seqlens_q, max_seqlen_q, seqused_k, block_table
        out.copy_(run(q, k, v, *sequences, softmax_scale, causal, window_size, softcap))

    return {
        "flash_attn_interface": flash_attn_with_kvcache,
        "flash_attn_3.flash_attn_interface": flash_attn_with_kvcache,
        "flash_attn.flash_attn_interface": flash_attn_varlen_func,
        "aiter.ops.triton.attention.unified_attention": unified_attention,
        "aiter.ops.triton.unified_attention": unified_attention,
    }


@pytest.fixture
def install(monkeypatch):
    def install(name, fault=None):
        calls, module = [], ModuleType(name)
        function = stand_ins(calls, fault)[name]
        setattr(module, function.__name__, function)
        monkeypatch.setitem(sys.modules, name, module)
        return calls

    return install


@pytest.fixture
def select(tuning):
    def select(**changes):
        q, kv = table(np.zeros((1, 16))), table(np.zeros((1, 8)))
        backend = PagedAttention(lambda: tuning, (FLASH_ATTENTION_3, FLASH_ATTENTION_2, AITER))
        graph = Graph.ending_at(Node(OP, (q, kv, kv), q.width, picked=False))
        backend.select(graph, replace(SETTINGS, **changes), "cpu")
        return backend

    return select


@pytest.mark.parametrize("module", stand_ins([]))
def test_a_sound_library_is_used(module, install, select, caplog):
    calls, backend = install(module), select()
    [library] = [x for x in (FLASH_ATTENTION_3, FLASH_ATTENTION_2, AITER) if module in x.modules]
    assert backend.description == library.name
    calls.clear()
    assert check_attention(backend, Attention(6, 2, 8, 0.4), SETTINGS, "cpu") is None
    assert calls and not caplog.messages


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raises", "raised RuntimeError"),
        ("reads unwritten slots", "is off by nan"),
        ("ignores the cap", "is off by"),
        ("sees one key more", "is off by"),
    ],
)
def test_a_faulty_library_gives_way_with_a_warning(fault, reason, install, select, caplog):
    calls, backend = install("flash_attn_interface", fault), select()
    [warning] = caplog.messages
    assert warning.startswith(f"Not using FlashAttention 3: it {reason}")
    calls.clear()
    assert check_attention(backend, OP, SETTINGS, "cpu") is None
    assert not calls and backend.description == "Triton attention"
    install("flash_attn.flash_attn_interface")
    assert select().description == "FlashAttention 2"


@pytest.mark.parametrize(
    "change", [{"batch_invariant": True}, {"dtype": "float32"}, {"block_size": 16}], ids=str
)
def test_a_library_that_does_not_suit_is_not_tried(change, install, select, caplog):
    calls = install("flash_attn.flash_attn_interface")
    assert select(**change).description == "Triton attention"
    assert not calls and not caplog.messages


def test_no_library_is_given_an_fp8_cache(install, select, caplog):
    calls = install("flash_attn_interface")
    assert select(kv_cache_dtype="fp8").description == "Triton attention"
    [warning] = caplog.messages
    assert not calls and "FlashAttention 3: it cannot read an FP8 cache" in warning


def test_a_broken_installation_is_named(select, tmp_path, monkeypatch, caplog):
    (tmp_path / "flash_attn_interface.py").write_text("import flash_attn_3._C")
    monkeypatch.syspath_prepend(tmp_path)
    assert select().description == "Triton attention"
    [warning] = caplog.messages
    assert "FlashAttention 3: importing it raised ModuleNotFoundError" in warning

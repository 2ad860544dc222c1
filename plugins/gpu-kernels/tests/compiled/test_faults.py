"""The emulator passes a right kernel, and catches each fault that is planted in it."""

import re

import pytest
import torch
import triton
import triton.language as tl
from ptx_emulator import Fault, Unsupported
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.errors import OutOfResources

pytestmark = [pytest.mark.slow, pytest.mark.compiled]


@pytest.fixture
def plant(gpu, monkeypatch):
    """Edits the PTX of the launches that follow."""

    def plant(pattern, replacement=""):
        def ptx(binary):
            edited, count = re.subn(pattern, replacement, binary.asm["ptx"])
            assert count
            return edited

        monkeypatch.setattr(gpu, "ptx", ptx)

    return plant


@triton.jit
def _product(a, b, out, depth, DOUBLED: tl.constexpr):
    rows, steps = tl.arange(0, 64), tl.arange(0, 32)
    sums = tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, 32):
        left = tl.load(a + rows[:, None] * depth + start + steps)
        right = tl.load(b + rows * depth + start + steps[:, None])
        sums = tl.dot(left, right + right if DOUBLED else right, sums)
    tl.store(out + rows[:, None] * 64 + rows, sums)


def multiply(doubled=False):
    a, b = torch.randint(-9, 9, (2, 64, 192), generator=torch.Generator().manual_seed(0)).half()
    out = torch.empty(64, 64)
    _product[1,](a, b, out, 192, doubled, num_stages=3)
    assert torch.equal(out, a.float() @ b.float().T * (1 + doubled))


@pytest.mark.parametrize(
    ("doubled", "pattern", "replacement", "fault"),
    [
        (False, r"bar\.sync\s+0;", "", "races"),
        (False, r"cp\.async\.wait_group\s+\d;", "", "wait for its cp.async"),
        (False, r"(cp\.async\.wait_group\s+)[1-9]", r"\g<1>9", "wait for its cp.async"),
        (False, r"wgmma\.wait_group\S+\s+\d;", "", "wait for the wgmma"),
        (True, r"fence\.proxy\.async\S*;", "", "proxy fence"),
        (False, r"(cp\.async\.cg\S+ \[ \S+) \+ 0", r"\1 + 65536", "outside the .* of shared"),
        (False, r"(cp\.async\.cg\S+ \[ \S+) \+ 0", r"\1 + 8", "misaligned .* shared"),
        (False, r"(st\.global\S+ \[ \S+) \+ 0", r"\1 + 2", "misaligned .* global"),
    ],
)
def test_in_a_pipelined_product(doubled, pattern, replacement, fault, plant):
    multiply(doubled)
    plant(pattern, replacement)
    with pytest.raises(Fault, match=fault):
        multiply(doubled)


@triton.jit
def _normalise(x, out, count):
    places = tl.arange(0, 256)
    values = tl.load(x + places, places < count, 0.0)
    tl.store(out + places, values / tl.sum(values) - tl.max(values), places < count)


def normalise():
    x, out = torch.arange(1.0, 257)[:255], torch.empty(256)[:255]
    _normalise[1,](x, out, 255)
    torch.testing.assert_close(out, x / x.sum() - 255)


@pytest.mark.parametrize(
    ("pattern", "replacement", "error", "message"),
    [
        (r"@%p\d+ (ld\.global)", r"\1", Fault, "4 bytes beyond a tensor\n.*test_faults.py:"),
        (r"@%p\d+ (st\.global)", r"\1", Fault, "4 bytes beyond a tensor"),
        (r"bar\.sync\s+0;", "", Fault, "read of shared memory races"),
        (r"(st\.shared\S+\s+\[) ?%r\d+", r"\1global_smem", Fault, "different values"),
        (r"\bret;", "ret; frobnicate.b32 %r1;", Unsupported, "frobnicate"),
        (r"max\.f32", "max.xorsign.abs.f32", Unsupported, "xorsign"),
        (r"%tid\.x", "%clock", Unsupported, "clock"),
    ],
)
def test_in_a_reduction(pattern, replacement, error, message, plant):
    normalise()
    plant(pattern, replacement)
    with pytest.raises(error, match=message):
        normalise()


def test_a_barrier_that_some_threads_go_around(plant):
    split = "{ .reg .pred low; setp.lt.u32 low, %tid.x, 40; @low bra $AWAY; }"
    plant(r"\bret;", f"{split} bar.sync 0; ret; $AWAY: bar.sync 0; ret;")
    with pytest.raises(Fault, match="different barriers"):
        normalise()


@triton.jit
def _reverse(x, BARRIER: tl.constexpr):
    places = tl.arange(0, 128)
    values = tl.load(x + 127 - places)
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + places, values)


def test_a_store_to_what_another_warp_loads():
    x = torch.arange(128)
    _reverse[1,](x, True)
    assert torch.equal(x, torch.arange(128).flip(0))
    with pytest.raises(Fault, match=r"race in global memory\n.* reads at .*\n.* writes at"):
        _reverse[1,](x, False)


@triton.jit
def _sum_by_last_to_arrive(parts, arrivals, out):
    """In two rounds, so that the news of a store passes through a third block."""
    places, own = tl.arange(0, 128), tl.program_id(0)
    tl.store(parts + own * 128 + places, places * own)
    tl.debug_barrier()
    if tl.atomic_add(arrivals + own // 10, 1, sem="acq_rel") == 9:  # noqa: SIM102
        if tl.atomic_add(arrivals + 10, 1, sem="acq_rel") == 9:
            total = tl.zeros((128,), tl.int32)
            for part in range(100):
                total += tl.load(parts + part * 128 + places)
            tl.store(out + places, total)


def merge():
    parts, arrivals, out = (torch.zeros(n, dtype=torch.int32) for n in (12800, 11, 128))
    _sum_by_last_to_arrive[100,](parts, arrivals, out)
    assert out.tolist() == [4950 * place for place in range(128)]


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        ("acq_rel", "relaxed"),
        ("acq_rel", "acquire"),
        ("acq_rel", "release"),
        (r"\.gpu\b", ".cta"),
        (r"(?s)(st\.global.*?)(bar\.sync.*?)(?=@%p\d+ atom)", lambda x: x[1] + _unbarred(x[2])),
    ],
    ids=["relaxed", "no release", "no acquire", "within the block", "no barrier"],
)
def test_in_a_merge_between_blocks(pattern, replacement, plant):
    merge()
    plant(pattern, replacement)
    with pytest.raises(Fault, match="race in global memory"):
        merge()


def _unbarred(text):
    return re.sub(r"bar\.sync\s+0;", "", text)


@triton.jit
def _chained(early, late, out, EAGER: tl.constexpr = False):
    if EAGER:
        gdc_launch_dependents()
    places = tl.arange(0, 128)
    values = tl.load(early + places)
    gdc_wait()
    tl.store(out + places, values + tl.load(late + places))


def test_what_a_dependent_launch_may_do_before_its_wait(plant):
    weight, a, b, c = (torch.ones(128) for _ in range(4))

    def launch(*arguments):
        _chained[1,](*arguments, launch_pdl=True)

    launch(weight, a, b)
    launch(weight, b, c)
    launch(b, c, a)  # The launch that wrote `b` has ended, since the last one waited for it.
    assert a.tolist() == [5] * 128
    launch(weight, a, b, True)
    with pytest.raises(Fault, match=r"must follow griddepcontrol.wait\n.* reads"):
        launch(a, b, c)
    plant(r"griddepcontrol\.wait ?;")
    with pytest.raises(Fault, match=r"must follow griddepcontrol.wait\n.* writes"):
        launch(weight, weight, c)


def test_what_a_driver_refuses(gpu, monkeypatch):
    with pytest.raises(Fault, match="grid"):
        _reverse[1, 65536](torch.arange(128), True)
    monkeypatch.setattr(gpu, "shared_bytes", 1024)
    with pytest.raises(OutOfResources):
        multiply()

"""Each rule of the simulated device."""

import threading

import pytest
import torch
from torch.nn import functional

from core.testing.simulated import SimulatedDevice
from tests.support import run_python

pytestmark = pytest.mark.simulated


@pytest.fixture(params=[torch.no_grad, torch.inference_mode], ids=["no_grad", "inference_mode"])
def mode(request):
    """Torch dispatches differently in the two."""
    with request.param():
        yield


@pytest.fixture
def device(mode):
    device = SimulatedDevice(banned_ops=["sort", "scatter", "outer"], banned_dtypes=[torch.float64])
    with device.scope():
        yield device


@pytest.fixture
def x(device):
    return torch.arange(4.0, device=device.name)


@pytest.mark.parametrize("name", ["privateuseone", "cuda", "xpu", "hpu", "xla"])
def test_poses_as_any_accelerator(name, mode):
    with SimulatedDevice(name).scope():
        made = [
            torch.ones(2, device=name),
            torch.tensor([1.0, 1.0], device=f"{name}:0"),
            torch.ones(2).to(torch.device(name)),
            torch.ones(2, pin_memory=True).to(device=name, non_blocking=True),
            torch.ones(2).pin_memory().to(name),
        ]
        made += [torch.ones(2, device=made[0].device), torch.ones(2).to(made[0])]
        if hasattr(torch.Tensor, name):
            made.append(getattr(torch.ones(2), name)())
        for tensor in made:
            assert tensor.device == torch.device(name, 0)
            assert getattr(tensor, f"is_{name}") and not tensor.is_cpu
            assert tensor.tolist() == [1, 1]


@pytest.mark.parametrize("name", ["cpu", "meta", "abacus", "xla:1"])
def test_refuses_a_name_that_it_cannot_pose_under(name):
    with pytest.raises(ValueError, match=f"cannot be called '{name}'; give a type of accelerator"):
        SimulatedDevice(name)


def test_refuses_to_ban_an_op_that_does_not_exist():
    with pytest.raises(ValueError, match=r"Cannot ban \['srot'\]"):
        SimulatedDevice(banned_ops=["srot"])


def test_computes_what_the_host_does_without_waiting(device):
    def layer(x, weight):
        q, k, v = functional.linear(x, weight).view(1, 5, 6, 4).transpose(1, 2).chunk(3, 1)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return functional.silu(mixed)[0, :, 1:].softmax(-1)

    inputs = torch.randn(5, 8), torch.randn(24, 8)
    result = layer(*(each.to(device.name, non_blocking=True) for each in inputs))
    assert device.syncs == 0
    torch.testing.assert_close(result.cpu(), layer(*inputs))


def test_views_share_memory_and_copies_do_not(device, x):
    host = x.cpu()
    back = host.to(device.name)
    x.view(2, 2)[1] = 7
    host[0] = 9
    assert (x.tolist(), back.tolist()) == ([0, 1, 7, 7], [0, 1, 2, 3])


MIXTURES = {
    "add": lambda x: x + torch.ones(4),
    "add to host": lambda x: torch.ones(4).add_(x),
    "add to host scalar": lambda x: torch.tensor(1.0).add_(x[0]),
    "cat": lambda x: torch.cat([torch.ones(4), x]),
    "index the host": lambda x: torch.ones(4)[x.long()],
    "index_select": lambda x: x.index_select(0, torch.tensor([0])),
    "put host values": lambda x: x.index_put_((x.long(),), torch.ones(4)),
}


@pytest.mark.parametrize("case", MIXTURES)
def test_host_and_device_tensors_do_not_mix(x, case):
    with pytest.raises(RuntimeError, match="mixes privateuseone and cpu tensors"):
        MIXTURES[case](x)


def test_a_host_scalar_mixes(x):
    assert (x * torch.tensor(2.0)).tolist() == [0, 2, 4, 6]


def test_numpy_cannot_read_the_device(x):
    with pytest.raises((RuntimeError, TypeError), match="numpy"):
        x.numpy()


def test_two_devices_do_not_mix_or_share_counters(mode):
    first, second = SimulatedDevice(), SimulatedDevice()
    with first.scope():
        a = torch.ones(2, device=first.name)
    with second.scope():
        b = torch.ones(2, device=second.name)
        with pytest.raises(RuntimeError, match="mixes two simulated devices"):
            a + b
        a.cpu()
    assert (first.syncs, second.syncs) == (1, 0)


def test_there_is_no_generator(device, x):
    with pytest.raises(RuntimeError):
        torch.Generator(device.name)
    with pytest.raises(RuntimeError, match="has none; draw the noise on the host"):
        x.exponential_(generator=torch.Generator())
    with pytest.raises(RuntimeError, match="has none; draw the noise on the host"):
        torch.rand(2, device=device.name, generator=torch.Generator())


SYNCS = {
    "cpu": (1, lambda x: x.cpu()),
    "tolist": (1, lambda x: x.tolist()),
    "item": (1, lambda x: x[0].item()),
    "branch": (1, lambda x: bool(x[0])),
    "nonzero": (1, lambda x: x.nonzero()),
    "mask": (1, lambda x: x[x > 0]),
    "list index": (1, lambda x: x[[0, 1]]),
    "repeat": (1, lambda x: torch.repeat_interleave(x.long())),
    "upload": (1, lambda x: torch.ones(4).to(x.device)),
    "literal": (1, lambda x: torch.tensor([1], device=x.device)),
    "copy in": (1, lambda x: x.copy_(torch.ones(4))),
    "copy out": (1, lambda x: torch.ones(4).copy_(x)),
    "sized repeat": (0, lambda x: torch.repeat_interleave(x.long(), output_size=6)),
    "async upload": (0, lambda x: torch.ones(4).to(x.device, non_blocking=True)),
    "async copy": (0, lambda x: x.copy_(torch.ones(4), non_blocking=True)),
    "device copy": (0, lambda x: x.copy_(x + 1)),
    "device index": (0, lambda x: x[x.long()]),
    "assign a number": (0, lambda x: x.__setitem__(1, 5.0)),
    "cast": (0, lambda x: x.half()),
    "host only": (0, lambda x: torch.ones(1).item()),
}


@pytest.mark.parametrize("case", SYNCS)
def test_syncs_are_counted(device, x, case):
    expected, action = SYNCS[case]
    action(x)
    assert device.syncs == expected


def test_a_new_shape_dtype_or_integer_compiles_and_new_values_do_not(device, x):
    def compiles(action):
        before = device.compilations
        action()
        return device.compilations - before

    other, short, half = x + 1, x[:3], x.half()
    assert compiles(lambda: x * 2.0) == 1
    assert compiles(lambda: other * 3.0) == 0
    assert compiles(lambda: short * 2.0) == 1
    assert compiles(lambda: half * 2.0) == 1
    assert [compiles(lambda i=i: x[i]) for i in (0, 1, 0)] == [1, 1, 0]
    assert compiles(lambda: torch.ones(9) * 2.0) == 0


BANNED = {
    "function": ("sort", lambda x: torch.sort(x)),
    "inside another op": ("sort", lambda x: x.argsort()),
    "in place": ("scatter_", lambda x: x.scatter_(0, x.long(), 1.0)),
    "composite": ("outer", lambda x: torch.outer(x, x)),
}


@pytest.mark.parametrize("case", BANNED)
def test_a_banned_op_raises_on_the_device_only(x, case):
    name, action = BANNED[case]
    action(x.cpu())
    with pytest.raises(RuntimeError, match=f"privateuseone has no {name};"):
        action(x)


def test_a_banned_dtype_raises_on_the_device_only(device, x):
    wide = x.to("cpu", torch.float64)
    assert wide.to(device.name, torch.float32).tolist() == [0, 1, 2, 3]
    for action in x.double, lambda: wide.to(device.name), lambda: x.sum(dtype=torch.float64):
        with pytest.raises(RuntimeError, match=r"torch\.float64, which privateuseone lacks"):
            action()


def test_empty_is_poisoned(device, x):
    for tensor in torch.empty(3, device=device.name), torch.empty_like(x), x.new_empty(2):
        assert tensor.isnan().all()
    assert torch.empty(2, dtype=torch.int32, device=device.name).tolist() == [113, 113]


def test_what_is_not_simulated_raises(device, x):
    with pytest.raises(NotImplementedError, match="use copy_"):
        x.data = x + 1
    with pytest.raises(NotImplementedError, match="returns a view"):
        x.unsqueeze_(0)
    with pytest.raises(NotImplementedError, match="resized"):
        torch.add(x, x, out=torch.empty(0, device=device.name))


def test_recording_computes_nothing(device, x):
    total = torch.zeros_like(x)
    with device.record():
        doubled, view = x * 2, x[1:]
        total += doubled
    assert doubled.isnan().all()
    assert (total.tolist(), view.tolist()) == ([0, 0, 0, 0], [1, 2, 3])


def test_replay_keeps_the_captured_addresses_and_numbers(device, x):
    total, scale = torch.zeros_like(x), 2
    with device.record() as replay:
        y = x * scale
        total += y
    x.fill_(1)
    replay()
    assert y.tolist() == [2] * 4
    x, scale = torch.zeros_like(x), 9
    replay()
    assert (y.tolist(), total.tolist()) == ([2] * 4, [4] * 4)


def test_a_graph_cannot_wait_or_nest(device, x):
    with device.record():
        for action in x[0].item, device.synchronize, lambda: torch.ones(1).to(device.name):
            with pytest.raises(RuntimeError, match="move it out of the capture"):
                action()
        with pytest.raises(RuntimeError, match="already capturing"), device.record():
            pass
    device.synchronize()
    assert device.syncs == 1


def test_capture_replays_on_new_inputs_of_the_same_shape(device, x):
    double, other = device.capture(lambda x: x * 2, (x,)), x + 1
    assert double(x).tolist() == [0, 2, 4, 6]
    compiled = device.compilations
    assert double(other).tolist() == [2, 4, 6, 8]
    assert device.compilations == compiled
    device.capture(lambda x: x * 2, (x,))
    assert device.compilations == compiled + 1
    with pytest.raises(RuntimeError, match=r"inputs of \[\[4\]\] got \[\[1\]\]"):
        double(x[:1])


def test_launch_runs_host_code_as_a_kernel_that_graphs_capture(device, x):
    def kernel(source, *, out):
        out.numpy()[:] = source.numpy() * 2
        return source + 1

    out = torch.zeros_like(x)
    with device.record() as replay:
        result = device.launch(kernel, x, out=out)
    assert out.tolist() == [0] * 4
    x.fill_(3)
    replay()
    assert (out.tolist(), result.tolist(), result.device) == ([6] * 4, [4] * 4, x.device)
    with pytest.raises(RuntimeError, match="not on privateuseone"):
        device.launch(kernel, torch.ones(4), out=out)


def test_a_scope_belongs_to_its_thread(device):
    seen = []

    def work():
        with pytest.raises((RuntimeError, ImportError)):
            torch.ones(1, device=device.name)
        with device.scope():
            seen.append(torch.ones(1, device=device.name).tolist())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [[1]]


def test_torch_is_as_before_once_the_scope_ends():
    device = SimulatedDevice()
    with device.scope():
        torch.ones(1, device=device.name)
    with pytest.raises((RuntimeError, ImportError)):
        torch.ones(1, device=device.name)
    assert torch._C._get_privateuse1_backend_name() == "privateuseone"


def test_a_torch_without_the_private_interfaces_gives_a_clear_error():
    result = run_python(
        "-c",
        "import torch.utils._python_dispatch as private; del private._disable_current_modes\n"
        "import core.testing.simulated",
    )
    message = result.stderr.splitlines()[-1]
    assert "private interfaces" in message and "run these tests with torch 2." in message


def test_pinned_memory_may_be_written_only_once_its_copy_is_over(device, x):
    pinned, event = torch.ones(8, pin_memory=True), device.event()
    x.copy_(pinned[:4], non_blocking=True)
    event.record()
    pinned[4:] = 2
    assert not event.query()
    event.synchronize()
    assert event.query() and device.syncs == 1
    pinned[0] = 3
    pinned.to(device.name, non_blocking=True)
    pinned.numpy()[7] = 4
    with pytest.raises(RuntimeError, match="Pinned memory was written while"):
        device.synchronize()


def test_a_copy_to_pinned_memory_arrives_when_it_is_waited_for(device, x):
    first, second, event = torch.zeros(4).pin_memory(), torch.zeros(4).pin_memory(), device.event()
    first.copy_(x, non_blocking=True)
    event.record()
    second.copy_(x.add_(1), non_blocking=True)
    assert first.isnan().all()
    event.synchronize()
    assert first.tolist() == [0, 1, 2, 3] and second.isnan().all()
    x.cpu()
    assert second.tolist() == [1, 2, 3, 4]


def test_memory_is_counted_and_runs_out(mode):
    device = SimulatedDevice(memory=1000)
    with device.scope():
        view = torch.ones(100, device=device.name)[:50]
        view + 1
        assert (device.memory.used, device.memory.peak) == (400, 600)
        with pytest.raises(RuntimeError, match="allocate 800 bytes, with 600 free"):
            torch.ones(200, device=device.name)
        del view
        assert device.memory.used == 0

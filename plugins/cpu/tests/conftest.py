"""Every instruction set: on this processor where it can, and under emulation in any case."""

import ctypes
import functools
import os
import platform
import struct
import subprocess
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from core.plugin import Parts, PhiloxGenerator, Rank, Weight
from core.reference import TorchAttention, TorchWorker
from core.testing import Chunk, Harness, table
from core_plugin_cpu import native
from core_plugin_cpu.attention import PagedAttention
from core_plugin_cpu.worker import CpuWorker

PLUGIN = Path(__file__).parents[1]
TOKENS = 29
# As a share of the largest value, by dtype or by what is quantised.
TOLERANCES = {"float32": 2e-5, "bfloat16": 2e-2, "float16": 3e-3, "int8": 4e-2, "int4": 0.3}

# qemu has no AVX-512, so SIMDe stands in for it, and our own emulation for AMX. On the rest it runs
# the very code that ships, and shows that each processor is given its best kernels and no
# instruction that it lacks.
SIMDE = ["amx", "avx512_bf16", "avx512", "avx2"]
QEMU = {
    "Haswell": ("x86_64", "avx2"),
    "Nehalem": ("x86_64", "portable"),
    "cortex-a53": ("aarch64", "portable"),
    "cortex-a76": ("aarch64", "neon_dot"),
    "max": ("aarch64", "neon_i8mm"),
}
# These differ from the next best only for quantised weights.
INTEGERS_ONLY = {"avx512_vnni", "neon_dot", "cortex-a76"}


def pytest_collection_modifyitems(items):
    """Spares the emulators long tests that would show nothing new."""

    def is_wanted(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        kind, name = params.get("isa") or params.get("integer_isa") or ("native", None)
        if name == "Haswell" and item.get_closest_marker("bitwise"):
            return "avx2" not in native.instruction_sets()  # Or the very same code runs natively.
        return kind == "native" or name == "amx" or not item.get_closest_marker("wide")

    items[:] = filter(is_wanted, items)
    for item in items:  # Under a sanitizer they would take long, and measure its memory.
        is_large = item.name.startswith(("test_conformance[scale/", "test_conformance[memory/"))
        if is_large and PLUGIN in item.path.parents:
            item.add_marker(pytest.mark.slow)


class RemoteLibrary:
    """Looks like the native library, but runs it in `remote.cpp`."""

    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __getattr__(self, name):
        return functools.partial(self.call, name.removeprefix("cpu_"))

    def call(self, name, *arguments):
        if name == "destroy":  # The garbage collector might send it in the middle of a message.
            return None
        arguments = list(arguments)
        if name == "pack":
            arguments[3] = ctypes.string_at(arguments[3], arguments[4])
        if name == "fill_adapter":
            arguments[5] = ctypes.string_at(arguments[5], 4 * arguments[6])
        if name == "step":
            result_sizes = native.SIZES.unpack(arguments[1])[native.PLAN_ARRAYS :]
            out, arguments[3] = arguments[3], bytes(sum(result_sizes))
        blobs = [
            struct.pack("q", x) if isinstance(x, int) else bytes(x)
            for x in [name.encode(), *arguments]
        ]
        self.process.stdin.write(struct.pack("q", len(blobs)))
        self.process.stdin.writelines(struct.pack("q", len(blob)) + blob for blob in blobs)
        self.process.stdin.flush()
        result, said = self.read(), self.read()
        if name == "step":
            ctypes.memmove(out, self.read(), len(arguments[3]))
        return said or struct.unpack("q", result)[0]

    def read(self):
        size = self.process.stdout.read(8)
        assert size, f"The emulated library died with status {self.process.wait()}"
        return self.process.stdout.read(*struct.unpack("q", size))


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    @functools.cache
    def build(*options):
        folder = tmp_path_factory.mktemp("build")
        options = "-DCMAKE_BUILD_TYPE=Release", *options  # As pip builds it, which ccache has seen.
        subprocess.run(["cmake", "-S", PLUGIN, "-B", folder, *options], check=True)
        subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count())], check=True)
        return folder

    return build


@pytest.fixture(scope="session")
def remote(build, tmp_path_factory):
    """`remote.cpp` for a kind of machine, on the installed library if that is of the kind."""

    @functools.cache
    def remote(machine):
        compiler = f"{machine}-linux-gnu-g++"
        if machine == platform.machine():
            folder = Path(native.library()._name).parent
        else:
            folder = build(
                "-DCMAKE_SYSTEM_NAME=Linux",
                f"-DCMAKE_SYSTEM_PROCESSOR={machine}",
                f"-DCMAKE_CXX_COMPILER={compiler}",
            )
        program = tmp_path_factory.mktemp(machine) / "remote"
        sources = [PLUGIN / "tests/remote.cpp", f"-I{PLUGIN}/csrc", folder / native.LIBRARY_NAME]
        subprocess.run([compiler, *sources, f"-Wl,-rpath,{folder}", "-o", program], check=True)
        return program

    return remote


def under_qemu(remote, processor):
    machine = QEMU[processor][0]
    system = f"/usr/{machine}-linux-gnu"
    model = "max,sve=off,pauth=off" if processor == "max" else processor  # They are only slow.
    return RemoteLibrary([f"qemu-{machine}", "-L", system, "-cpu", model, remote(machine)])


def slow(kind, names):
    return [pytest.param((kind, name), marks=pytest.mark.slow) for name in names]


def natively(names):
    return [("native", name) for name in native.instruction_sets() if name in names]


@pytest.fixture(
    scope="module",
    params=[
        *natively(set(native.instruction_sets()) - INTEGERS_ONLY),
        *slow("simde", SIMDE),
        *slow("qemu", [name for name in QEMU if name not in INTEGERS_ONLY]),
    ],
    ids="-".join,
)
def isa(request, build, remote):
    yield from running_on(*request.param, build, remote)


@pytest.fixture(
    scope="module",
    params=[
        *natively(
            {"amx", "avx512_bf16", "avx512_vnni", "avx2", "neon_i8mm", "neon_dot", "portable"}
        ),
        *slow("simde", ["amx", "avx512_bf16", "avx2"]),
        *slow("qemu", [name for name, (machine, _) in QEMU.items() if machine == "aarch64"]),
    ],
    ids="-".join,
)
def integer_isa(request, build, remote):
    yield from running_on(*request.param, build, remote)


def running_on(kind, name, build, remote):
    with pytest.MonkeyPatch.context() as patch:
        if kind == "simde":
            folder = build("-DCORE_CPU_EMULATE=ON")
            library = native.open_library(str(folder / native.LIBRARY_NAME))
        else:
            library = under_qemu(remote, name) if kind == "qemu" else native.library()
        patch.setattr(native, "library", lambda: library)
        if kind == "qemu":
            name = QEMU[name][1]
            assert native.instruction_sets()[0] == name
        patch.setenv("CORE_CPU_ISA", name)
        yield name
        if kind == "qemu":
            library.process.communicate()


@pytest.fixture
def new_worker(monkeypatch):
    def new_worker(threads=2, generator=None):
        monkeypatch.setenv("CORE_CPU_THREADS", str(threads))
        attention, generator = PagedAttention(), generator or PhiloxGenerator()
        return CpuWorker(
            Parts(rank=Rank(), attention=attention, generator=generator, communicator=None)
        )

    return new_worker


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def weight(rng):
    """Makes a random weight that keeps the size of what it multiplies."""

    def weight(*shape):
        scale = shape[-1] ** -0.5 if len(shape) == 2 else 1
        return Weight.from_array("w", rng.normal(0, scale, shape))

    return weight


@pytest.fixture
def inputs(rng):
    """Makes a node with a random row for each token. With `poisoned`, token 0 gives NaN."""

    def inputs(width, poisoned=False):
        values = rng.normal(size=(TOKENS, width))
        values[0] *= np.nan if poisoned else 1
        return table(values)

    return inputs


@pytest.fixture
def mixed_steps(rng):
    """Prefills, chunks and decodes of three sequences, with blocks of 16. Two change slots."""

    def chunk(count, blocks, cached=0, slots=None):
        return Chunk(rng.integers(TOKENS, size=count), blocks, cached, slots)

    a, b, c = [9, 2, 7, 4, 12, 10], [3, 8, 1], [6, 5, 11]
    return [
        [chunk(67, a), chunk(1, b), chunk(16, c)],
        [chunk(1, c, 16, (6, 20)), chunk(18, a, 67, (9, 21)), chunk(2, b, 1)],
        [chunk(1, a, 85, (21, 9)), chunk(2, c, 17, (20, 20)), chunk(1, b, 3)],
    ]


@pytest.fixture
def matches_reference(new_worker):
    def check(output, dtype, steps=None, quantization=None, kv_cache_dtype="auto", **options):
        parts = Parts(
            rank=Rank(), attention=TorchAttention(), generator=PhiloxGenerator(), communicator=None
        )
        options = {"block_size": 16, "context": 1200, "blocks": 99, **options}
        formats = {"dtype": dtype, "quantization": quantization, "kv_cache_dtype": kv_cache_dtype}
        ours = Harness(new_worker(), output, **formats, **options)
        reference = Harness(TorchWorker(parts), output, dtype="float32", **options)
        tolerance = max(TOLERANCES.get(name, 0) for name in formats.values())
        for chunks in steps or [[Chunk(range(TOKENS), range(1, 9))]]:
            expected = reference.values(chunks)
            assert np.isfinite(expected).all()
            bound = tolerance * np.abs(expected).max()
            np.testing.assert_allclose(ours.values(chunks), expected, rtol=0, atol=bound)

    return check


@pytest.fixture
def has_the_same_bits(new_worker, rng):
    """Compares one step with chunks among neighbours, for an output in which token 0 gives NaN.

    The spare block and slot, and all that the chunks are given, start as NaN. A `window` gets a
    pool of its own, and loses the blocks behind it.
    """

    def check(output, length=90, window=None, **options):
        tokens, count = rng.integers(1, TOKENS, size=length), -(-length // 16)
        options |= {"context": 600, "blocks": 40}
        whole = Harness(new_worker(threads=1), output, block_size=32, **options)
        expected = whole.values([Chunk(tokens, range(1, 40))])
        assert np.isfinite(expected).all()

        windows = {window: 50} if window else {}
        pieces = Harness(new_worker(threads=3), output, block_size=16, windows=windows, **options)
        blocks, own = rng.permutation(count) + 2, rng.permutation(count) + 51 - count

        def chunk(tokens, start, slots):
            kept = np.where(np.arange(count) < (start - (window or 0) + 1) // 16, 0, own)
            return Chunk(tokens, blocks, start, slots, {window: kept})

        pieces.values([chunk([0] * 16 * count, 0, (2, 2)), Chunk([0] * 16, [0])], rows=[0])
        cuts, read = sorted({0, 1, 2, 4, 9, 33, 34, *range(length - 20, length + 1, 10)}), 2
        for index, (start, stop) in enumerate(pairwise([*cuts[:-1], length - 1, length])):
            neighbour = [Chunk([0] * (index % 3), [1])] if index % 3 else []
            write = read if index % 2 else 5 - read
            actual = pieces.values([*neighbour, chunk(tokens[start:stop], start, (read, write))])
            np.testing.assert_array_equal(actual[index % 3 :], expected[start:stop])
            read = write

    return check

"""Compile what the launchers launch for a GPU that is not here, and print what each binary needs.

    python ahead_of_time.py sm_90 gfx942

It needs a process in which Triton does not interpret. The launchers get tensors without memory, in
the shapes of real models, and Triton specialises on them as it would on a device.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from core.plugin import (
    DRAW,
    Activation,
    Attention,
    AxialRope,
    ClampedSwiGlu,
    Experts,
    LayerNorm,
    Linear,
    RmsNorm,
    RoutedExperts,
    Weight,
)
from core.reference import pack
from core.testing import ENCODINGS, random_quantized
from core_gpu_kernels.kernels import offered
from core_gpu_kernels.kernels.attention import attend
from core_gpu_kernels.kernels.paging import Sequences, write
from core_gpu_kernels.kernels.sampling import Needs, resolve, sample
from core_gpu_kernels.tuning import amd, nvidia

ANY = Weight.from_array("any", np.zeros(1))
PACKED = {"int4": (1,), "int4 with zeros": (8192,), "fp8 by block": (8192,), "Q5_K": (1,)}
"""The numbers of tokens, which choose the tile, for which each encoding is compiled."""


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


def packed(name, *rows, inputs=4096):
    one = pack([random_quantized("w", ENCODINGS[name], 1, inputs, 1)])
    return one.map(lambda x: empty(*rows, x.shape[1], dtype=x.dtype)).to("meta")


def attention(
    tuning,
    op,
    steps,
    dtype=torch.bfloat16,
    pairs=0,
    block=16,
    invariant=False,
    fp8=False,
    ahead=False,
):
    heads = 100_000, block, op.kv_heads
    cache = (empty(*heads, op.head_size, dtype=torch.uint8 if fp8 else dtype),) * 2
    cache += (empty(*heads, dtype=torch.float32),) * 2 * fp8
    for count, tokens in steps:
        widths = [heads * op.head_size for heads in (op.heads, op.kv_heads, op.kv_heads)]
        q, k, v = empty(tokens, sum(widths), dtype=dtype).split(widths, 1)
        sequences = Sequences(ints(count + 1), ints(count), ints(count, 512))
        angles = empty(tokens, pairs, dtype=torch.float32) if pairs else None
        q, out = write(tuning, op, q, k, v, cache, sequences, angles, angles)
        later = empty(tokens, 1, dtype=torch.float32) if ahead else None
        attend(tuning, invariant, op, q, cache, sequences, out, later)


def launches(tuning):
    """Yields a name for each group of launches, and then makes them."""
    one, many, prompt = (1, 1), (256, 256), (3, 8192)
    yield "heads of 128"
    attention(tuning, Attention(32, 8, 128, 0.1), [one, many, (1, 40), prompt], pairs=64)
    attention(tuning, Attention(32, 8, 128, 0.1), [prompt], pairs=64, invariant=True)
    yield "heads of 64"
    attention(tuning, Attention(14, 2, 64, 0.1), [one, prompt], torch.float16)
    yield "heads of 80"
    attention(tuning, Attention(32, 32, 80, 0.1, window=2047), [one, prompt], pairs=16)
    yield "heads of 96"
    attention(tuning, Attention(32, 32, 96, 0.1), [one, prompt], pairs=48)
    yield "heads of 256"
    attention(tuning, Attention(16, 8, 256, 0.1, 4096, 50.0), [one, many, prompt], pairs=128)
    attention(tuning, Attention(16, 8, 256, 0.1, 1024), [one, prompt], ahead=True)
    yield "heads of 512"
    attention(tuning, Attention(8, 2, 512, 1.0), [prompt])
    yield "odd sizes"
    attention(tuning, Attention(9, 3, 7, 0.1, window=1), [one, prompt], pairs=3, block=5)
    yield "an FP8 cache"
    attention(tuning, Attention(32, 8, 128, 0.1), [one, prompt], pairs=64, fp8=True)
    yield "float32 attention"
    attention(tuning, Attention(32, 8, 128, 0.1), [one, prompt], torch.float32, pairs=64)

    yield "rows"
    kernels, x = offered(tuning, batch_invariant=True), empty(19, 4096)
    kernels["add_rms_norm"](RmsNorm(ANY, 1e-5), x, x, empty(4096))
    kernels["add_layer_norm"](
        LayerNorm(ANY, ANY, 1e-5), *[empty(19, 12288)] * 2, *[empty(12288)] * 2
    )
    kernels["head_rms_norm"](RmsNorm(ANY, 1e-5, per_head=True), x, empty(128))
    for kind in "silu", "gelu", "gelu_tanh":
        kernels[f"gated_{kind}"](Activation(kind), *empty(19, 2 * 14336).chunk(2, 1))
    kernels["relu"](Activation("relu"), x)
    coordinates, frequencies = empty(19, 3, dtype=torch.float32), empty(192, dtype=torch.float32)
    kernels["axial_rope"](AxialRope(128, 3, ANY), x, coordinates, frequencies)
    yield "products"
    kernels["linear"](Linear(ANY), x, empty(50257, 4096), empty(50257))
    yield "float32 products"
    kernels["linear"](Linear(ANY), x.float(), empty(4096, 4096).float(), None)
    yield "experts"
    op = Experts(*[(ANY,) * 128] * 3, 8, True, "silu")
    weights = empty(128, 768, 2048), empty(128, 768, 2048), empty(128, 2048, 768)
    for rows in 1, 512, 8192:
        offered(tuning, False)["experts"](op, empty(rows, 2048), empty(rows, 128), *weights)
    yield "packed weights"
    kernels = offered(tuning, False)
    for name, counts in PACKED.items():
        for count in counts:
            kernels["quantized_linear"](Linear(ANY), empty(count, 4096), packed(name, 6144), None)
    yield "packed experts"
    op = RoutedExperts(*[(ANY,) * 32] * 3, 4, ClampedSwiGlu(1.702, 7.0))
    stacks = [packed("mxfp4", 32, 2880, inputs=2880)] * 3 + [empty(32, 2880)] * 3
    for rows in 1, 8192:
        kernels["quantized_routed_experts"](op, empty(rows, 2880), empty(rows, 32), *stacks)

    yield "sampling"
    logits, draws = empty(3, 151_936, dtype=torch.float32), ints(3, DRAW.itemsize // 4)
    everything = Needs(edits=True, random=True, top_k=True, top_p=True, logprobs=5)
    sample(tuning, everything, logits, draws, ints(9), ints(9, 2), ints(1, 4748))
    resolve(ints(9), ints(3))


def resources(binary):
    if "amdgcn" in binary.asm:
        text = binary.asm["amdgcn"]
        registers, spilled, scratch = (
            int(re.search(rf"\.{name}:\s+(\d+)", text)[1])
            for name in ("vgpr_count", "vgpr_spill_count", "private_segment_fixed_size")
        )
        matrix = "v_mfma" in text or "v_wmma" in text
        return {"registers": registers, "spills": spilled + scratch, "matrix_units": matrix}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    matrix = re.search(r"\b(wg)?mma\.", binary.asm["ptx"]) is not None
    return {"registers": registers, "spills": stack, "matrix_units": matrix}


def compile_for(name):
    if name.startswith("sm_"):
        number = int(name.removeprefix("sm_"))
        target, tuning = GPUTarget("cuda", number, 32), nvidia(divmod(number, 10), processors=132)
    else:
        tuning = amd(name, processors=304)
        target = GPUTarget("hip", name, tuning.lanes)
    driver = SimpleNamespace(
        get_current_device=lambda: name,
        get_current_stream=lambda device: None,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    binaries = {}

    def compile_only(kernel, *args, warmup, **options):
        binary = RUN(kernel, *args, warmup=True, **options)
        binaries.setdefault(binary.hash, (group, binary))

    triton.JITFunction.run = compile_only
    for group in launches(tuning):  # noqa: B007
        pass
    for group, binary in binaries.values():
        facts = {"target": name, "group": group, "kernel": binary.name}
        print(json.dumps(facts | {"shared": binary.metadata.shared} | resources(binary)))


RUN = triton.JITFunction.run

if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compile_for(argument)

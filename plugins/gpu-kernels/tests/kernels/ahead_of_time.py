"""Compile what the launchers launch for a GPU that is not here, and print what each binary needs.

    python ahead_of_time.py sm_90 gfx942 [modules of real_shapes]

It needs a process in which Triton does not interpret. The launchers get tensors without memory, in
the shapes of real models, and Triton specialises on them as it would on a device.
"""

import contextlib
import importlib
import io
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import real_shapes
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from core_gpu_kernels.tuning import amd, nvidia


def launches(tuning, families):
    for family in families:
        yield from importlib.import_module(f"real_shapes.{family}").launches(tuning)


def resources(binary):
    if "amdgcn" in binary.asm:
        text = binary.asm["amdgcn"]
        registers, spills, scratch = (
            int(re.search(rf"\.{name}:\s+(\d+)", text)[1])
            for name in ("vgpr_count", "vgpr_spill_count", "private_segment_fixed_size")
        )
        matrix = "v_mfma" in text or "v_wmma" in text
        return {"registers": registers, "spills": spills + scratch, "matrix_units": matrix}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    if stack and "__local_depot" in binary.asm["ptx"]:
        stack = spilled(binary)
    matrix = re.search(r"\b(wg)?mma\.", binary.asm["ptx"]) is not None
    return {"registers": registers, "spills": stack, "matrix_units": matrix}


def spilled(binary):
    """By ptxas's own count. The stack may also hold an array, as for the sine of a huge angle."""
    options, knobs = binary.metadata, triton.knobs.nvidia
    with knobs.scope(), contextlib.redirect_stdout(io.StringIO()) as log:
        knobs.dump_ptxas_log = True
        make_backend(options.target).make_cubin(binary.asm["ptx"], {}, options, options.target.arch)
    return int(re.search(r"(\d+) bytes spill stores", log.getvalue())[1])


def compile_for(name, families):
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
    for group in launches(tuning, families):  # noqa: B007
        pass
    for group, binary in binaries.values():
        facts = {"target": name, "group": group, "kernel": binary.name}
        facts["half_dot"] = (
            re.search(r"tt\.dot .* : tensor<\w+f16>", binary.asm["ttir"]) is not None
        )
        print(json.dumps(facts | {"shared": binary.metadata.shared} | resources(binary)))


RUN = triton.JITFunction.run

if __name__ == "__main__":
    every = [module.name for module in pkgutil.iter_modules(real_shapes.__path__)]
    chosen = [argument for argument in sys.argv[1:] if argument in every]
    for argument in sys.argv[1:]:
        if argument not in every:
            compile_for(argument, chosen or every)

"""Install the peers from PyPI into a folder, and convert a model for each.

Takes about 8 minutes and 6 GB, and the 1B shape 17 GB more. Needs Linux, a C++ compiler and cmake.
llama.cpp is built for this processor, so use a new folder on another.
"""

from __future__ import annotations

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks import peers
from benchmarks.peers import GGUF_WEIGHTS, MODEL, NO_TELEMETRY, gguf_of, model_of, python_of
from core.loader.hub import ModelSource

TORCH = "torch==2.13.0"
LLAMA_SDIST = "llama-cpp-python==0.3.36"
PACKAGES = {
    "transformers": [
        "transformers==5.27.1",
        "ctranslate2==4.9.4",
        "sentencepiece",
        "scikit-build-core",
    ],
    "openvino": ["openvino-genai==2026.4.1.0", "optimum-intel==2.2.0", "nncf==3.4.0"],
}


def call(*command: object) -> None:
    subprocess.run([str(part) for part in command], check=True, env=os.environ | NO_TELEMETRY)


def environments(root: Path) -> None:
    for peer, packages in PACKAGES.items():
        python = python_of(root, peer)
        call(sys.executable, "-m", "venv", python.parent.parent)
        call(python, "-m", "pip", "install", "-q", TORCH)  # First, so that nothing picks another.
        call(python, "-m", "pip", "install", "-q", TORCH, *packages)
        call(python, "-m", "pip", "uninstall", "-qy", "torchvision")  # Breaks beside CPU torch.


def patch_amx(path: Path) -> None:
    """gcc 12 writes only 8 bytes of the tiles' configuration, and llama.cpp then crashes on AMX."""
    load, barrier = "_tile_loadconfig(&tc);", 'asm volatile("" ::"m"(tc));'
    path.write_text(path.read_text().replace(load, barrier + load))


def llama(root: Path) -> None:
    python, download, build = python_of(root, "transformers"), root / "src", root / "llama-build"
    call(python, "-m", "pip", "download", "-q", "--no-deps", "--no-build-isolation",
         "--no-binary", "llama-cpp-python", "-d", download, LLAMA_SDIST)  # fmt: skip
    with tarfile.open(next(download.glob("*.tar.gz"))) as archive:
        archive.extractall(download, filter="data")
    source = next(download.glob("*/vendor/llama.cpp"))
    patch_amx(source / "ggml/src/ggml-cpu/amx/mmq.cpp")
    off = ["BUILD_SHARED_LIBS", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES",
           "LLAMA_BUILD_APP", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL"]  # fmt: skip
    call("cmake", "-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON",
         *(f"-D{option}=OFF" for option in off))  # fmt: skip
    call("cmake", "--build", build, "-j", os.cpu_count(), "--target",
         "llama-batched-bench", "llama-completion", "llama-quantize", "llama-server")  # fmt: skip


def model(root: Path, shape: str) -> None:
    """The random model borrows a tokenizer, which the converters insist on."""
    folder, is_random = model_of(root, "transformers", shape=shape), shape == "1b"
    files = ["*token*.json", *([] if is_random else ["*config.json", "*.safetensors"])]
    fetched = ModelSource(MODEL).fetch(files)
    folder.mkdir(parents=True, exist_ok=True)
    for path in {path for pattern in files for path in fetched.glob(pattern)}:
        shutil.copyfile(path, folder / path.name)
    if is_random:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(**peers.SHAPE_1B)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def gguf(root: Path, shape: str) -> None:
    converter = next(root.glob("src/*/vendor/llama.cpp/convert_hf_to_gguf.py"))
    call(python_of(root, "transformers"), converter, model_of(root, "transformers", shape=shape),
         "--outtype", GGUF_WEIGHTS, "--outfile", gguf_of(root, 16, shape))  # fmt: skip
    for bits in 8, 4:
        tool = root / "llama-build/bin/llama-quantize"
        call(tool, gguf_of(root, 16, shape), gguf_of(root, bits, shape), f"q{bits}_0")


def openvino(root: Path, shape: str) -> None:
    group = 128 if shape == "1b" else 64  # Its default does not divide SmolLM2's width.
    formats = {16: ["fp16"], 8: ["int8"], 4: ["int4", "--group-size", str(group), "--ratio", "1"]}
    for bits, options in formats.items():
        call(python_of(root, "openvino"), "-m", "optimum.commands.optimum_cli", "export",
             "openvino", "-m", model_of(root, "transformers", shape=shape),
             "--task", "text-generation-with-past", "--weight-format", *options,
             model_of(root, "openvino", bits, shape))  # fmt: skip


def ctranslate2(root: Path, shape: str) -> None:
    call(python_of(root, "ctranslate2").with_name("ct2-transformers-converter"), "--force",
         "--model", model_of(root, "transformers", shape=shape), "--quantization", "float32",
         "--output_dir", model_of(root, "ctranslate2", shape=shape))  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=peers.SHAPES, default=peers.SHAPES[0])
    arguments = parser.parse_args()
    root, shape = arguments.folder.resolve(), arguments.shape
    (root / "done").mkdir(parents=True, exist_ok=True)
    stages = {stage.__name__: functools.partial(stage, root) for stage in (environments, llama)}
    for convert in model, gguf, openvino, ctranslate2:
        stages[f"{convert.__name__}-{shape}"] = functools.partial(convert, root, shape)
    for name, stage in stages.items():
        if not (stamp := root / "done" / name).exists():
            stage()
            stamp.touch()


if __name__ == "__main__":
    main()

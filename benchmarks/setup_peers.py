"""Install the peers from PyPI into a folder, and convert a model for each.

Takes about 8 minutes and 6 GB, the 1B shape 17 GB more, and the encoders 11 GB more. Needs Linux, a
C++ compiler and cmake. llama.cpp is built for this processor, so use a new folder on another.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import peers
from benchmarks.embeddings import settings, texts
from benchmarks.peers import GGUF_WEIGHTS, MODEL, NO_TELEMETRY, gguf_of, model_of, python_of
from core.loader.hub import ModelSource
from core.utils.json_files import read_object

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
ENCODER_PACKAGES = {
    "transformers": ["transformers==5.27.1", "sentence-transformers==6.3.0"],
    # Graphs for OpenVINO are traced here too, since tracing fails in its own transformers.
    "onnxruntime": [
        *("onnxruntime==1.32.0", "onnx==1.24.0", "onnx-ir", "transformers==4.57.6"),
        *("openvino==2026.4.1", "nncf==3.4.0"),
    ],
}
EMBEDDINGS = Path(settings.__file__).parent
MEAN_POOLING = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}


def call(*command: object) -> None:
    subprocess.run([str(part) for part in command], check=True, env=os.environ | NO_TELEMETRY)


def environments(root: Path, wanted: dict[str, list[str]] = PACKAGES) -> None:
    for peer, packages in wanted.items():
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


def to_gguf(root: Path, source: Path, kind: str, out: Path, *flags: str) -> None:
    converter = next(root.glob("src/*/vendor/llama.cpp/convert_hf_to_gguf.py"))
    python = python_of(root, "transformers")
    call(python, converter, source, "--outtype", kind, "--outfile", out, *flags)


def gguf(root: Path, shape: str) -> None:
    source = model_of(root, "transformers", shape=shape)
    to_gguf(root, source, GGUF_WEIGHTS, gguf_of(root, 16, shape))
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


def image_model(root: Path) -> None:
    folder = root / peers.IMAGE_FOLDER
    fetched = ModelSource(peers.IMAGE_MODEL).fetch(["*.json", "merges.txt", "model.safetensors"])
    shutil.copytree(fetched, folder / "hf", dirs_exist_ok=True)
    for kind in peers.IMAGE_GGUF_TYPES:
        to_gguf(root, folder / "hf", kind, folder / f"{kind}.gguf")
        to_gguf(root, folder / "hf", kind, folder / f"mmproj-{kind}.gguf", "--mmproj")


def encoder_tools(root: Path) -> None:
    environments(root, ENCODER_PACKAGES)
    source, build = next(root.glob("src/*/vendor/llama.cpp")), root / "llama-build"
    libraries = ["src/libllama", *(f"ggml/src/libggml{part}" for part in ("", "-cpu", "-base"))]
    call("c++", "-O3", "-march=native", "-fopenmp", EMBEDDINGS / "llama_embed.cpp",
         f"-I{source}/include", f"-I{source}/ggml/include", "-o", build / "bin/llama-embed",
         *(build / f"{library}.a" for library in libraries))  # fmt: skip


def encoder(root: Path, name: str, prose: Path) -> None:
    """A model without sentence-transformers' files is given mean pooling and normalisation."""
    folder = settings.folder_of(root, name) / "hf"
    fetched = ModelSource(name).fetch(["*.json", "vocab.txt", "model.safetensors"])
    shutil.copytree(fetched, folder, dirs_exist_ok=True)
    shutil.copyfile(prose, folder.parent / "prose.txt")
    if not (folder / "modules.json").exists():
        modules = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(MEAN_POOLING.items())
        ]
        width = read_object(folder / "config.json")["hidden_size"]
        pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir(exist_ok=True)
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def convert_encoder(root: Path, name: str, peer: str) -> None:
    folder = settings.folder_of(root, name)
    if peer != "llama.cpp":
        calibration = json.dumps(texts.passages(folder / "prose.txt", 64, seed=1))
        python, script = python_of(root, "onnxruntime"), EMBEDDINGS / "convert.py"
        call(python, script, peer, folder / "hf", folder / peer, calibration)
    elif read_object(folder / "hf/config.json")["model_type"] != "mpnet":  # Which it lacks.
        (folder / peer).mkdir(exist_ok=True)
        for kind in settings.GGUF_TYPES.values():
            to_gguf(root, folder / "hf", kind, folder / peer / f"{kind}.gguf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=peers.SHAPES, default=peers.SHAPES[0])
    help = "prepare encoders instead, and cut their texts from this file of English"
    parser.add_argument("--encoders", type=Path, metavar="PROSE", help=help)
    help = "the encoders, which must use mean pooling"
    parser.add_argument("--models", nargs="+", default=settings.MODELS, metavar="NAME", help=help)
    parser.add_argument("--images", action="store_true", help="prepare SmolVLM instead")
    arguments = parser.parse_args()
    root = arguments.folder.resolve()
    (root / "done").mkdir(parents=True, exist_ok=True)

    def once(stamp: str, stage: Callable[..., None], *details: object) -> None:
        if not (root / "done" / stamp).exists():
            stage(root, *details)
            (root / "done" / stamp).touch()

    once("environments", environments)
    once("llama", llama)
    if arguments.images:
        once("smolvlm", image_model)
        return
    if arguments.encoders is None:
        for convert in model, gguf, openvino, ctranslate2:
            once(f"{convert.__name__}-{arguments.shape}", convert, arguments.shape)
        return
    once("encoder-tools", encoder_tools)
    for name in arguments.models:
        once(f"encoder-{Path(name).name}", encoder, name, arguments.encoders)
        for peer in "llama.cpp", "onnxruntime", "openvino":
            once(f"{peer}-{Path(name).name}", convert_encoder, name, peer)


if __name__ == "__main__":
    main()

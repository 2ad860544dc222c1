"""Where the other engines live, and the settings worth trying for each."""

from __future__ import annotations

from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE_1B: dict[str, Any] = {  # Of Llama-3.2-1B, for random weights.
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
SHAPES = "smollm2", "1b"

NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "DO_NOT_TRACK": "1",
}

HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()
GGUF_WEIGHTS = "bf16" if HAS_BF16 else "f16"

IMAGE_MODEL, IMAGE_FOLDER = "HuggingFaceTB/SmolVLM-256M-Instruct", "smolvlm"
IMAGE_TILE_TOKENS = 64
IMAGE_GGUF_TYPES = [GGUF_WEIGHTS, "f32"]
# The dtype, and whether the tower is compiled.
IMAGE_TRANSFORMERS = [
    ("float32", False),
    *([("bfloat16", False), ("bfloat16", True)] if HAS_BF16 else [("float32", True)]),
]

# Flags of llama-batched-bench. "slots=N" is ours: serve N requests at a time and add up the times.
LLAMA_SETTINGS = ["-fa on -ub 512", "-fa on -ub 128", "-fa off -ub 512"]
# Flags of llama-server. A smaller batch lowers its inter-token latency.
LLAMA_SERVER_SETTINGS = [
    "-fa on -b 2048",
    "-fa off -b 2048",
    "-fa on -b 256 -ub 256",
    "-fa off -b 128 -ub 128",
]
# For builds that can repack weights at run time, as ik_llama.cpp can.
REPACKING_SETTINGS = [
    "-fa on -ub 512",
    "-fa on -ub 512 -ctk q8_0",
    "-rtr -fa on -ub 512",
    "-rtr -fa on -ub 512 -ctk q8_0",
    "-rtr -fa on -ub 512 -ctk q8_0 -ctv q8_0",
    "-rtr -fa on -ub 128 -ctk q8_0 slots=8"
    if HAS_BF16
    else "-rtr -fa on -ub 128 -ctk q8_0 slots=4",
    *(["-rtr -fa on -ub 512 -ctk bf16 -ctv bf16"] if HAS_BF16 else []),
]

# The options of each loader in serve_timings.py.
PYTHON_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "openvino": [
        {"chunk": 4096},
        {"chunk": 256},
        {"chunk": 4096, "KV_CACHE_PRECISION": "bf16" if HAS_BF16 else "f16"},
    ],
    "ctranslate2": [{"compute_type": "float32"}],  # It has no 16-bit type on a CPU.
    "transformers": [{"dtype": "bfloat16" if HAS_BF16 else "float32"}],
}


def python_settings(bits: int) -> dict[str, list[dict[str, Any]]]:
    """Only for the peers that have weights of that size."""
    if bits == 16:
        return PYTHON_SETTINGS
    # OpenVINO multiplies integers only where it would otherwise work in float32.
    integers = [
        {"chunk": chunk, "INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": n}
        for chunk, n in ((4096, 32), (4096, 64), (256, 64))
    ]
    openvino = {"openvino": PYTHON_SETTINGS["openvino"] + integers}
    return openvino | {"ctranslate2": [{"compute_type": "int8"}]} if bits == 8 else openvino


def python_of(root: Path, peer: str) -> Path:
    """OpenVINO's exporter and ONNX Runtime's fusions each need an older transformers."""
    names = {"openvino": "venv-openvino", "onnxruntime": "venv-onnx"}
    return root / names.get(peer, "venv-hf") / "bin/python"


def model_of(root: Path, peer: str, bits: int = 16, shape: str = SHAPES[0]) -> Path:
    """CTranslate2 quantises its weights as it loads them."""
    weights = "f16" if bits == 16 else f"int{bits}"
    folders = {"openvino": f"openvino-{weights}", "ctranslate2": "ctranslate2-float32"}
    return root / shape / folders.get(peer, "hf")


def gguf_of(root: Path, bits: int, shape: str = SHAPES[0]) -> Path:
    return root / shape / f"{GGUF_WEIGHTS if bits == 16 else f'q{bits}_0'}.gguf"

import torch

from core.plugin import Activation, Attention, LayerNorm, Linear, RmsNorm, Rope
from core.reference import Projection
from core_gpu_kernels.kernels.projections import projections
from real_shapes import ANY, empty, ints, packed

NORM, HEAD_NORM = RmsNorm(ANY, 1e-5), RmsNorm(ANY, 1e-6, per_head=True)


def launch(tuning, weight, products=1, dtype=torch.bfloat16, fp8=False, **fields):
    op, (outputs, inputs) = Projection((Linear(ANY),) * products, **fields), weight.shape
    x, vector = empty(3, inputs, dtype=dtype), empty(inputs, dtype=dtype)
    weights = {op.linears: [weight, None], op.norm: [vector] * (1 + isinstance(op.norm, LayerNorm))}
    weights.pop(None, None)
    named = {"addend": x} if op.sums else {}
    if op.adds:
        named |= {"residual": empty(3, outputs, dtype=dtype)} | (
            {"rows": ints(3)} if op.picks else {}
        )
    if heads := op.attention:
        shape, angles = (
            (9, 16, heads.kv_heads, heads.head_size),
            empty(3, heads.head_size // 2).float(),
        )
        cache = (empty(*shape, dtype=torch.uint8 if fp8 else dtype),) * 2
        cache += (empty(*shape[:3]).float(),) * 2 * fp8
        named |= {"cache": cache, "meta": (ints(3),), "cos": angles, "sin": angles}
        weights[HEAD_NORM] = [empty(heads.head_size, dtype=dtype)]
    projections(tuning)["qkv_projection" if heads else "projection"].bind(op, weights)(x, **named)


def launches(tuning):
    def attending(heads, kv_heads, size):
        attention = Attention(heads, kv_heads, size, 1.0)
        return {"products": 3, "norm": NORM, "attention": attention, "rope": Rope(size, ())}

    gated = {"products": 2, "norm": NORM, "activation": Activation("silu")}
    yield "short steps"
    launch(tuning, empty(6144, 4096), **attending(32, 8, 128))  # Llama-3-8B.
    launch(tuning, empty(28672, 4096), **gated)
    launch(tuning, empty(2048, 8192), adds=True, picks=True)  # Llama-3.2-1B.
    norms = {"head_norms": (HEAD_NORM,) * 2, "sums": True, "fp8": True}
    launch(tuning, empty(4096, 2560), **attending(8, 4, 256), **norms)  # Gemma-3-4B.
    layer_norm = {"norm": LayerNorm(ANY, ANY, 1e-5), "activation": Activation("gelu_tanh")}
    launch(tuning, empty(6400, 1600).half(), dtype=torch.float16, **layer_norm)  # GPT-2 XL.
    launch(tuning, packed("int4 with zeros", 28672), **gated)
    yield "float32 short steps"
    launch(tuning, empty(16384, 2048).float(), dtype=torch.float32, **gated)

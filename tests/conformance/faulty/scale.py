"""Workers that are right on a tiny model, and wrong at some size that a real one reaches."""

import functools
from dataclasses import replace

import numpy as np
import torch

from core.graph.rewrites import with_ops, with_weights
from core.numpy_reference import DEFINITIONS, NumpyWorker
from core.plugin import Capabilities, Graph, Rope, Weight
from core.reference import KERNELS, TorchAttention, TorchWorker
from tests.conformance.faulty.ops import untried, with_argument, with_batch
from tests.conformance.faulty.workers import Amending, with_draws
from tests.conformance.sound import Overlapping


def with_inputs(index, edit):
    """A worker that edits its tokens (0), positions (1) or rows (2) on their way to the device."""

    class Worker(TorchWorker):
        def inputs(self, plan):
            arrays = list(super().inputs(plan))
            arrays[index] = edit(arrays[index]).astype(np.int32)
            return tuple(arrays)

    return Worker


def with_graph(change, capabilities=None):
    class Worker(TorchWorker):
        def __init__(self, parts):
            super().__init__(parts, capabilities)

        def load(self, graph, settings):
            return super().load(change(graph), settings)

    return Worker


def with_result(name, edit):
    return untried(name, lambda op, *rest: edit(KERNELS[name](op, *rest).clone()))


def with_attention(attend):
    """`attend` gets the sound method, and then its arguments."""

    class Attention(TorchAttention):
        def attend(self, *arguments):
            return attend(super().attend, *arguments)

    return lambda parts: TorchWorker(replace(parts, attention=Attention()))


def in_bfloat16(values):
    return torch.from_numpy(np.array(values)).bfloat16().long().numpy()


def zeroing(place):
    def edit(x):
        x[place] = 0
        return x

    return edit


def linear_that_sums_in_its_dtype(op, x, weight, bias):
    total = torch.zeros(len(x), len(weight), dtype=x.dtype)
    for part, columns in zip(x.split(64, 1), weight.split(64, 1), strict=True):
        total += part @ columns.T
    return total if bias is None else total + bias


def norm_in_its_dtype(op, x, weight):
    return x * torch.rsqrt((x * x).float().mean(-1, keepdim=True) + op.eps).to(x.dtype) * weight


def norm_of_4096_columns(op, x, weight):
    return x * torch.rsqrt((x * x)[:, :4096].sum(-1, keepdim=True) / x.shape[1] + op.eps) * weight


def layer_norm_that_sums_in_its_dtype(op, x, weight, bias):
    centred = (x - x.sum(-1, keepdim=True) / x.shape[1]).float()
    return (centred / centred.std(-1, unbiased=False, keepdim=True) * weight + bias).to(x.dtype)


def interleaved_rope(op, x, cos, sin):
    pairs = x.reshape(len(x), -1, op.head_size // 2, 2).transpose(2, 3).reshape(x.shape)
    turned = KERNELS["rope"](op, pairs, cos, sin).reshape(len(x), -1, 2, op.head_size // 2)
    return turned.transpose(2, 3).reshape(x.shape)


def one_rope_table(graph):
    first = next((node.op for node in graph.nodes if isinstance(node.op, Rope)), None)

    def change(op):
        same = isinstance(op, Rope) and len(op.frequencies) == len(first.frequencies)
        return replace(op, frequencies=first.frequencies) if same else op

    return Graph.ending_at(with_ops(graph.output, change))


def one_cap(graph):
    first = next((node.op for node in graph.nodes if node.op.name == "soft_cap"), None)
    return Graph.ending_at(
        with_ops(graph.output, lambda op: first if op.name == "soft_cap" else op)
    )


class ReadsBfloat16AsFloat16(TorchWorker):
    def __init__(self, parts):
        super().__init__(parts, Capabilities(dtypes=("float32", "float16")))

    def load(self, graph, settings):
        def misread(weight):
            if (weight.dtype, settings.dtype) != ("bfloat16", "float16"):
                return weight
            return Weight.holding(weight.name, weight.read().view(np.float16), "float16")

        return super().load(with_weights(graph, misread), settings)


def attend_to_2048(attend, op, *rest):
    return attend(replace(op, window=min(op.window or 2048, 2048)), *rest)


def attend_with_slots_of_16_bits(attend, op, q, k, v, cache, meta):
    return attend(op, q, k, v, cache, with_blocks(meta, lambda x: x % (2**16 // cache[0].shape[1])))


def attend_with_blocks_of_16_bits(attend, op, q, k, v, cache, meta):
    return attend(op, q, k, v, cache, with_blocks(meta, lambda x: x % 2**16))


def attend_in_float16(attend, op, q, k, v, *rest):
    return attend(op, q, k, v.half().to(v.dtype), *rest)


def scan_with_a_narrow_state(op, x, *rest):
    result, [store] = KERNELS["ssm_scan"](op, x, *rest), rest[-2]
    store.copy_(store.to(x.dtype))
    return result


def with_blocks(meta, edit):
    return tuple(edit(x) if i == 0 or (i > 2 and i % 3 == 2) else x for i, x in enumerate(meta))


def attend_with_64_heads(attend, op, *rest):
    return zeroing(np.s_[:, 64 * op.head_size :])(attend(op, *rest))


def attend_with_a_window_of_1024(attend, op, *rest):
    return attend(replace(op, window=op.window and min(op.window, 1024)), *rest)


def experts_with_a_capacity(op, x, routing, *rest):
    kept = (routing != 0).cumsum(0) <= 512
    return KERNELS["routed_experts"](op, x, routing * kept, *rest)


def experts_of_8192_inner(op, x, scores, gate, up, down):
    return KERNELS["experts"](op, x, scores, gate[:, :8192], up[:, :8192], down[..., :8192])


def sinks_of_32_heads(op, q, k, v, sinks, *rest):
    return KERNELS["sink_attention"](op, q, k, v, sinks[torch.arange(op.heads) % 32], *rest)


def chunks_of_4096(op, *rest):
    return KERNELS["chunked_attention"](replace(op, chunk=min(op.chunk, 4096)), *rest)


def delta_that_forgets_at_1024(op, q, k, v, a, *rest):
    return KERNELS["gated_delta"](
        op, q, k, v, a + 1e4 * (torch.arange(len(a)) == 1024)[:, None], *rest
    )


HALF = Capabilities(dtypes=("float32", "float16"))

RopeInBfloat16 = with_inputs(1, in_bfloat16)
RopeTableOf8192 = with_inputs(1, lambda positions: positions.clip(max=8191))
PositionsOf16Bits = with_inputs(1, lambda positions: positions % 2**16)
TokensOf16Bits = with_inputs(0, lambda tokens: tokens % 2**16)
RowsOf12Bits = with_inputs(2, lambda rows: rows % 4096)
SeesLast2048 = with_attention(attend_to_2048)
SlotsOf16Bits = with_attention(attend_with_slots_of_16_bits)
BlocksOf16Bits = with_attention(attend_with_blocks_of_16_bits)
Has64Heads = with_attention(attend_with_64_heads)
CapsTheWindow = with_attention(attend_with_a_window_of_1024)
CachesInFloat16 = with_attention(attend_in_float16)
KeepsStateInItsDtype = untried("ssm_scan", scan_with_a_narrow_state)
SumsInItsDtype = untried("linear", linear_that_sums_in_its_dtype)
OverflowsSquares = untried("rms_norm", norm_in_its_dtype, HALF)
NormsOneBlock = untried("rms_norm", norm_of_4096_columns)
OverflowsTheMean = untried("layer_norm", layer_norm_that_sums_in_its_dtype, HALF)
TurnsNeighbours = untried("rope", interleaved_rope)
OneRopeTable = with_graph(one_rope_table)
OneSoftCap = with_graph(one_cap)
SiluOf16384Columns = with_result("silu", zeroing(np.s_[:, 16384:]))
HeadOf17Bits = with_result("linear", zeroing(np.s_[:, 2**17 :]))
GeluOf4096Rows = with_result("gelu", zeroing(np.s_[4096:]))
ConvOf8192Columns = with_result("causal_conv", zeroing(np.s_[:, 8192:]))
Routes256Experts = with_result("route", zeroing(np.s_[:, 256:]))
HeadNormOf256 = with_argument("head_rms_norm", 1, lambda x: x * (torch.arange(len(x)) < 256))
LatentsOf256 = with_argument("latent_attention", 2, lambda x: x * (torch.arange(x.shape[1]) < 256))
StatesOf128 = with_argument("ssm_scan", 2, lambda x: x * (torch.arange(x.shape[1]) < 128))
AdaptersOf8Bits = with_argument("lora", 2, lambda slots: slots % 256)
CoordinatesOf16Bits = with_argument("axial_rope", 1, lambda x: x.long().short().float())
ReachInBfloat16 = with_argument("range_attention", 3, lambda x: x.bfloat16().float())
ExpertsHaveACapacity = untried("routed_experts", experts_with_a_capacity)
ExpertsOf8192 = untried("experts", experts_of_8192_inner)
SinksOf32Heads = untried("sink_attention", sinks_of_32_heads)
ChunksOf4096 = untried("chunked_attention", chunks_of_4096)
ForgetsAt1024 = untried("gated_delta", delta_that_forgets_at_1024)
EncodesFirst2048 = with_argument("encoder_attention", 2, lambda v: zeroing(np.s_[2048:])(v.clone()))
StateSlotsOf10Bits = with_batch(lambda batch: {"state_slots": batch.state_slots % 1024})
TablesOf256Sequences = with_batch(
    lambda batch: {"block_table": batch.block_table[np.arange(len(batch.cached)) % 256]}
)
CachedOf16Bits = with_batch(lambda batch: {"cached": batch.cached % 2**16})
WindowBlocksOf12Bits = with_batch(
    lambda batch: {"window_tables": {n: x % 4096 for n, x in batch.window_tables.items()}}
)

CutsSeeds = with_draws(lambda draws: {"seed": draws["seed"] % 2**32})
MasksOf8Bits = with_draws(lambda draws: {"mask": np.fmod(draws["mask"], 256)})
KeepsTop1024 = with_draws(lambda d: {"top_k": np.where(d["top_p"] < 1, 1024, d["top_k"])})
RemembersLast8192 = with_draws(
    lambda draws: {
        "history_start": np.maximum(draws["history_start"], draws["output_start"] - 8192)
    }
)


class DrawsOf16Bits(Amending):
    def amend(self, result):
        result.tokens %= 2**16


class RanksOf16Bits(Amending):
    def amend(self, result):
        if result.scores:
            result.scores.ranks %= 2**16


class RepeatsLast(TorchWorker):
    """Applies repetition_penalty after presence_penalty, by turning the second into biases."""

    def step(self, plan):
        draws, biases = plan.draws.copy(), []
        for draw in draws:
            output = np.unique(plan.history[draw["output_start"] : draw["history_stop"]])
            draw["bias_start"] = len(biases)
            biases += [(token, -draw["presence_penalty"]) for token in output]
            draw["bias_stop"], draw["presence_penalty"] = len(biases), 0
        return super().step(replace(plan, draws=draws, biases=np.array(biases, plan.biases.dtype)))


class Refers256Draws(Overlapping):
    def resolve(self, tokens):
        return super().resolve(np.where(tokens < 0, -1 - (-1 - tokens) % 256, tokens))


def in_numpy(name, fault):
    """`fault` gets the sound definition, and then its arguments."""
    kernels = {name: functools.partial(fault, DEFINITIONS[name])}
    return lambda parts: NumpyWorker(parts, kernels=kernels)


def decoding_far(edit):
    """`edit` changes the result of a step that decodes beyond 4,096 tokens."""

    def attention(sound, op, q, k, v, cache, batch):
        result = sound(op, q, k, v, cache, batch)
        is_far = len(q) == len(batch.cached) and batch.cached.max() > 4096
        return edit(result, op, batch) if is_far else result

    return in_numpy("attention", attention)


def without_bias_if(condition):
    def linear(sound, op, x, weight, bias):
        return sound(op, x, weight, None if condition(x, weight) else bias)

    return in_numpy("linear", linear)


def attend_without_first_keys(sound, op, q, k, v, cache, batch):
    positions = batch.positions()[:, None]
    return sound(op, q, k, v * ((positions == 0) | (positions % 4096 > 0)), cache, batch)


def attend_to_512_after_cached(sound, op, q, k, v, cache, batch):
    result = sound(op, q, k, v, cache, batch)
    return zeroing(np.s_[512:])(result) if batch.cached.tolist() > [0] else result


def attend_with_a_float16_sum(sound, op, q, k, v, cache, batch):
    """Only for even weights, whose sum is the count of the keys."""
    result = sound(op, q, k, v, cache, batch)
    return result * (q.any() or batch.cached.max() < 65504)


class Has64Layers(NumpyWorker):
    def load(self, graph, settings):
        layers = list(graph.attentions)
        graph.cache_owners.update({node: layers[i % 64] for i, node in enumerate(layers)})
        return super().load(graph, settings)


class Counts1024Steps(NumpyWorker):
    count = 0

    def step(self, plan):
        self.count += 1
        batch = replace(plan.batch, tokens=plan.batch.tokens * (self.count <= 1024))
        return super().step(replace(plan, batch=batch))


DropsAPartialPart = decoding_far(lambda y, op, b: np.where((b.cached[:, None] + 1) % 512, y / 2, y))
JoinsTheFirstHead = decoding_far(lambda y, op, batch: np.tile(y[:, : op.head_size], op.heads))
JoinsOneSequence = decoding_far(lambda y, op, b: np.where(b.cached[:, None] > 4096, y[:1], y))
DropsFirstKeys = in_numpy("attention", attend_without_first_keys)
Continues512 = in_numpy("attention", attend_to_512_after_cached)
SumsWeightsInFloat16 = in_numpy("attention", attend_with_a_float16_sum)
WindowOf16Bits = in_numpy(
    "window_attention",
    lambda sound, op, *rest: sound(replace(op, window=min(op.window, 32767)), *rest),
)
WrongAt128Rows = without_bias_if(lambda x, weight: 64 < len(x) <= 128)
WrongIfLarge = without_bias_if(lambda x, weight: min(weight.shape) >= 1024)


def on_floats(name, index, edit):
    def kernel(sound, op, *arguments):
        return sound(op, *arguments[:index], edit(arguments[index]), *arguments[index + 1 :])

    return in_numpy(name, kernel)


def with_fields(name, fields):
    return in_numpy(name, lambda sound, op, *rest: sound(replace(op, **fields(op)), *rest))


def overflowing(x):
    return np.where(x > 88, np.float32(np.inf), x)


def cap_by_exp(sound, op, q, k, *rest):
    overflows = np.abs(q).max() * np.abs(k).max() * op.scale > 44 * op.soft_cap
    return sound(op, q, k, *rest) * np.float32(np.nan if overflows else 1)


OverflowsTheCap = in_numpy("capped_attention", cap_by_exp)
OverflowsSoftplus = on_floats("ssm_scan", 1, overflowing)
Sees127Ahead = with_argument("lookahead_attention", 3, lambda ahead: ahead.clamp(max=127))
ExpertsKnowOnlySilu = with_fields("experts", lambda op: {"activation": "silu"})
AlwaysNormalises = with_fields("route", lambda op: {"normalise": True})
RopeFromItsBase = with_fields(
    "rope", lambda op: {"frequencies": op.frequencies[1] ** np.arange(len(op.frequencies))}
)
GreedyIfCold = with_draws(lambda d: {"temperature": d["temperature"] * (d["temperature"] > 0.05)})
NeverRewards = with_draws(lambda d: {"repetition_penalty": d["repetition_penalty"].clip(min=1)})
Has300Biases = with_draws(
    lambda d: {"bias_stop": np.minimum(d["bias_stop"], d["bias_start"] + 300)}
)

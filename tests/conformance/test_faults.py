"""Each faulty plugin fails the check meant for it, with a message that points at the fault."""

import re

import psutil
import pytest

from core.testing.conformance import ranks

HEADS = "attention/heads[14/2-float32]"
ATTENTION = {
    "SeesNextToken": (HEADS, "mask is off by one, showing the next token"),
    "HidesOwnToken": (HEADS, "mask is off by one, hiding the token itself"),
    "WrongHeadMapping": (HEADS, "14 heads on 2 KV heads.*head h reads KV head h % kv_heads"),
    "IgnoresScale": (HEADS, "op.scale is ignored"),
    "ReadsStaleCache": (HEADS, "cache is read before it is written"),
    "IgnoresWindow": ("attention/windows[float32]", "the window is ignored"),
    "WindowTooWide": ("attention/windows[bfloat16]", "the window is one too wide"),
    "MasksFromChunkStart": ("attention/chunked_prefill[float32]", "follows cached.*position 7 "),
    "StopsAt512": ("attention/long_context[causal-float32]", "long context.*position 512 "),
    "ReadsUnwrittenSlots": ("attention/poisoned_cache[causal-float32]", "unwritten.*gives nan"),
    "MasksWithTenThousand": ("magnitudes/attention_scores[float32]", "Likely cause: .* mask"),
    "AddsToCache": ("attention/reused_blocks[float32]", "hold stale keys and values"),
    "AssumesBlocksOf16": ("attention/block_sizes[float32]", "blocks of size 1 "),
    "NeedsPowerOfTwoHeads": ("attention/head_sizes[float32]", "heads of size 7.*head_dim"),
    "OneCacheForAllLayers": ("attention/layers[float32]", "each with its own cache"),
    "OneCacheForAllWorkers": ("lifecycle/two_workers", "must share no state"),
}
GENERATORS = {
    "IgnoresSeed": ("generator/seed_and_position_matter", "ignores the seed"),
    "TruncatesSeed": ("generator/seed_and_position_matter", "ignores the upper 32 bits"),
    "IgnoresPosition": ("generator/seed_and_position_matter", "ignores the position"),
    "Shared": ("generator/rows_are_independent", "must share no state"),
    "Exponential": ("generator/distribution", "not Gumbel"),
    "NotPhilox": ("generator/known_answers", "but Philox4x64-10"),
}
COMMUNICATORS = {
    "Averages": (
        "collectives/two_ranks[all_reduce]",
        r"a trial of all_reduce gave \[1.0, .* of 2s",
    ),
    "ReducesInPlace": ("collectives/two_ranks[all_reduce]", "all_reduce overwrote its input"),
    "GathersBackwards": ("collectives/two_ranks[all_gather]", "in the order of the ranks"),
    "Crashes": ("collectives/two_ranks[send_and_receive]", "rank 0 exited with status 7"),
    "RoundsToBfloat16": ("collectives/two_ranks[tensor_parallel]", "but the model on one rank is"),
    "SumsOverAllStages": ("collectives/four_ranks[tensor_and_pipeline_parallel]", "instead of 2s"),
}
SLOW = {"Averages", "RoundsToBfloat16", "SumsOverAllStages", "GathersBackwards"}
WORKERS = {
    "DropsBias": ("ops/linear[float32]", "kernel linear_without_bias is off by"),
    "WrapsWrongKernel": ("ops/linear[float32]", "kernel linear_without_bias is off by"),
    "RaisesOnBias": ("ops/linear[float32]", "raised RuntimeError .* or raise NotImplementedError"),
    "CompilesInEveryStep": ("capabilities/buckets[captured]", "is compiled after warm-up"),
    "DropsLateRows": ("ops/linear[bfloat16]", "^linear .* gives 0 .* at position 32 "),
    "FixesEps": ("ops/rms_norm[float32]", "rms_norm of width 7 with eps 1e-05"),
    "DropsOffset": ("ops/embed_by_position[float32]", "kernel embed_without_offset is off by"),
    "InterleavesRope": ("ops/rope[float32]", "kernel rope_of_neighbours is off by"),
    "ApproximatesGelu": ("ops/activation[gelu-float32]", "gelu kernel gelu_tanh is off by"),
    "OffersWrongScan": ("state/ssm_scan[float32]", "kernel scan_without_skip is off by"),
    "ProjectsWithItsOwnEps": ("ops/fused_short_steps[mlp-bfloat16]", "^a sum, .* instead of"),
    "ProjectsWithOneHeadNorm": ("ops/fused_short_steps[attention-float32]", "in the cache"),
    "FalseFloat32": ("ops/linear[float32]", "in float32 .* lower precision"),
    "FalseBfloat16": ("ops/embed[bfloat16]", "bfloat16, which the capabilities allow, raised"),
    "FalseOp": ("ops/layer_norm[float32]", "layer_norm .* which the capabilities allow, raised"),
    "FalseMixedBatches": ("attention/mixed_batches[float32]", "mixed batches .* raised"),
    "FalseLimit": ("capabilities/default_limits", "as large as the declared defaults"),
    "FalseInvariance": ("capabilities/batch_invariant[float32]", "batch_invariant is declared"),
    "BreaksInvarianceOnRequest": ("capabilities/batch_invariant[float32]", "not bitwise identical"),
    "IgnoresQuantization": ("capabilities/quantization[int8]", "quantization is ignored"),
    "IgnoresZeros": ("quantized/matrices[int]", "int4 with zeros.* instead of"),
    "RoundsScales": ("quantized/matrices[int]", "int8 by row.* instead of"),
    "IgnoresRowScales": ("quantized/matrices[fp4]", "nvfp4.* instead of"),
    "IgnoresMinimums": ("quantized/matrices[gguf]", "Q4_K.* instead of"),
    "FlushesFp8": ("quantized/matrices[fp8]", "fp8 by row.* instead of"),
    "ReversesScales": ("quantized/experts", "more than rounding explains"),
    "OffersWrongPackedLinear": ("quantized/matrices[int]", "linear_without_zeros is off by"),
    "OffersWrongPackedExperts": ("quantized/experts", "with_the_first_scales is off by"),
    "ReusesItsOutput": ("overlap/results_stay_apart", "must not be overwritten"),
    "ResolvesByPlace": ("overlap/references", "draw i of the previous step"),
    "LeavesHistoryUnresolved": ("overlap/references_in_history", "In plan.history too"),
    "ResolvesToNoToken": ("overlap/reference_to_no_token", "raised IndexError"),
    "HasTwoBuffers": ("overlap/abandoned_steps", "no free buffer"),
    "RefersToTheFirstDraw": ("overlap/redraw", "also for the next step's references"),
    "RedrawsAsItCollects": ("overlap/redraw", "replace the step's"),
    "EditsItsLogitsInPlace": ("overlap/redraw_from_raw_logits", "After a draw with logprobs=1"),
    "RedrawsOnlyWithMasks": ("overlap/redraw_from_raw_logits", "a redraw with a draw with biases"),
    "RedrawsWithoutLogprobs": ("overlap/redraw_from_raw_logits", "its logprobs or logits"),
    "MisspellsAnOp": ("capabilities/declaration", "no op 'gated_detla' .did you mean"),
    "DeclaresNothing": ("capabilities/declaration", "ops lacks .* no model runs"),
    "FreezesBlockTable": ("capabilities/buckets[captured]", "captured and padded to Shape"),
    "IgnoresTopP": ("sampling/filters[top_p]", "With {'top_p'"),
    "CapsTopK": ("sampling/huge_top_k", "top_k=600 keeps"),
    "IgnoresMask": ("sampling/biases_and_masks", "A mask allows only its tokens"),
    "PenalisesPrompt": ("sampling/penalties", "frequency_penalty ignores the prompt"),
    "IgnoresTemperature": ("sampling/distribution[seed]", "at temperature 0.7"),
    "SeedsByRow": ("sampling/seeded_draws_ignore_neighbours", "in a batch than alone"),
    "TiesGoToLast": ("sampling/greedy", "tie goes to the lowest id"),
    "RanksFromZero": ("sampling/scores", "^ranks is 0 instead of 1"),
    "AlwaysFindsAToken": ("sampling/no_token", "gives NO_TOKEN"),
    "ClosesOnlyOnce": ("lifecycle/close[new]", r"second close\(\)"),
    "ChangesPlan": ("lifecycle/plan_is_unchanged", "changed plan.history"),
    "NeedsEveryResultCollected": ("lifecycle/uncollected_step", "never collected"),
    "MemoryInMebibytes": ("lifecycle/memory", "both are in bytes"),
    "CountsOneLayer": ("lifecycle/footprint", "per_block .* over all layers"),
    "CacheOneBlockShort": ("lifecycle/highest_block", "highest block id"),
    "RoundsLogits": ("models/against_transformers[gpt2-float32]", "transformers gives"),
}
SCAN = "state/ssm_scan[float32]"
NEWER_OPS = {
    "OverflowsSigmoid": ("ops/sigmoid[float32]", "^sigmoid .* gives nan.* an overflow"),
    "SkipsLastColumns": ("ops/scale_columns[float32]", "column (19[2-9]|20[0-2]),"),
    "DropsPositionOffset": ("ops/scale_by_position[bfloat16]", "position 4 .*offset is ignored"),
    "RoutesTiesToLast": ("ops/route[bfloat16]", "^route .* instead of"),
    "RoutesWithoutEpsilon": ("ops/route[float32]", "^route .* gives nan"),
    "RoutesWithoutBias": ("ops/route[bfloat16]", "^route .* instead of"),
    "RoutesWithoutGroups": ("ops/route[bfloat16]", "^route .* instead of"),
    "RanksGroupsByBest": ("ops/route[bfloat16]", "^route .* instead of"),
    "DropsNegativeWeights": ("ops/routed_experts[bfloat16]", "^routed_experts .* instead of"),
    "DropsDownBias": ("ops/routed_experts[bfloat16]", "^routed_experts .*down_bias is ignored"),
    "AlwaysWeighsOutput": ("ops/routed_experts[bfloat16]", "^routed_experts .* instead of"),
    "NeverClamps": ("ops/routed_experts[bfloat16]", "^routed_experts .* instead of"),
    "ScalesSinks": ("attention/sink_attention[bfloat16]", "at position 0 "),
    "SinksWithoutWindow": ("attention/sink_attention[float32]", "at position 11 "),
    "SlidesChunks": ("attention/chunked_attention[bfloat16]", "at position 19 "),
    "DropsRopeScores": ("attention/latent_attention[bfloat16]", "at position 1 "),
    "ReadsUnwrittenLatents": ("attention/latent_attention[float32]", "unwritten.*gives nan"),
    "SharesCacheByKeys": ("attention/shared_cache", "may share a cache.* instead of"),
    "OneTableForAllWindows": ("windows/pools", "a pool for each window.* instead of"),
    "IgnoresRadius": ("encoder/texts[bfloat16]", "at position 0 "),
    "MirrorsBias": ("encoder/texts[bfloat16]", "^encoder_attention .* instead of"),
    "SeesOtherTexts": ("encoder/texts[bfloat16]", r"in a step of 0\+37, 0\+1, "),
    "VariesWithTexts": ("encoder/batch_invariant[float32]", "on 3 tokens .* not bitwise"),
    "ReversesTaps": ("state/causal_conv[bfloat16]", "at position 0 "),
    "KeepsPadding": ("state/causal_conv[bfloat16]", "at position 71 "),
    "InterleavesKeyHeads": ("state/gated_delta[bfloat16]", "at position 0 "),
    "ForgetsBetweenChunks": ("state/gated_delta[bfloat16]", "at position 64 "),
    "IgnoresStepLimit": ("state/ssm_scan[bfloat16]", "^ssm_scan .*SsmScan.step_limit is ignored"),
    "ReadsWriteSlot": (SCAN, "write one slot and read another.* at position 71 "),
    "ZeroesByProduct": (SCAN, "slots that hold NaN, gives nan"),
    "ClearsWriteSlotFirst": (SCAN, "the same slot.* at position 5 "),
    "UpdatesReadSlot": (SCAN, "run twice.* at position 4 "),
    "MovesState": (SCAN, "two sequences read.* at position 4 "),
    "HasNoSlots": ("state/causal_conv[float32]", "op is declared, but .* no size_groups"),
    "KeepsStaleInputs": ("named/inputs[float32]", "that gives b. .* zeros if the plan lacks it"),
    "ReturnsPadding": ("named/outputs[float32]", r"'every'\] \(float32 \(64, 37\)\) is wrong"),
    "VariesWithBatch": ("capabilities/batch_invariant_kernels[float32]", "causal_conv .* bitwise"),
}
STEERED = {
    "OneAdapterAStep": ("steered/lora[bfloat16]", "^lora with 4 slots .* instead of"),
    "MultipliesUnusedSlots": ("steered/lora[float32]", "^lora .* gives nan"),
    "BlendsRows": ("steered/replace_rows[float32]", "^replace_rows .* gives nan"),
    "RoundsCoordinates": ("steered/axial_rope[bfloat16]", "^axial_rope .* instead of"),
    "NeverLooksAhead": ("steered/lookahead_attention[bfloat16]", "at position 2 "),
    "LooksOnlyBack": ("tower/range_attention[bfloat16]", "^range_attention .* instead of"),
    "AveragesTooFew": ("tower/pick_mean[bfloat16]", "^pick_mean .* instead of"),
    "JoinsByColumn": ("tower/pick_joined[bfloat16]", "^pick_joined .* instead of"),
    "ClearsTheCache": ("updates/floats[bfloat16]", "reads the earlier cache"),
    "RoundsNewValues": ("updates/floats[float32]", "from a worker that loaded the same values"),
    "KeepsItsOwnCopies": ("updates/floats[bfloat16]", "from a worker that loaded the same values"),
    "DeclinesEveryChange": ("updates/floats[float32]", "declines a slot of lora"),
}
FEW_BITS = "held in too few bits"
LIMIT = "a fixed limit"
SCALE = {
    "RopeInBfloat16": ("scale/positions[by_head-bfloat16]", "rope's positions are rounded to bf"),
    "RopeTableOf8192": ("scale/positions[by_head-bfloat16]", "positions are capped at 8,192"),
    "PositionsOf16Bits": ("scale/positions[embeddings-float32]", "positions are held in 16 bits"),
    "CoordinatesOf16Bits": ("scale/positions[by_head-float32]", "^axial_rope, .* in 16 bits"),
    "CachedOf16Bits": ("scale/positions[recurrent-float32]", "^causal_conv, .* position 65536 "),
    "SeesLast2048": ("scale/context[bfloat16]", "^attention .* only the last 2,048 tokens"),
    "CapsTheWindow": ("scale/context[bfloat16]", "^window_attention, .* only the last 1,024"),
    "ChunksOf4096": ("scale/context[bfloat16]", "^chunked_attention, .* a part of a long context"),
    "SlotsOf16Bits": ("scale/cache_slots[bfloat16]", f"^attention .* {FEW_BITS}"),
    "BlocksOf16Bits": ("scale/block_ids", f"65,600 blocks .* {FEW_BITS}"),
    "WindowBlocksOf12Bits": ("scale/window_pools", f"^window_attention, .* {FEW_BITS}"),
    "StateSlotsOf10Bits": ("scale/state_slots[bfloat16]", f"slots of state, .* {FEW_BITS}"),
    "TokensOf16Bits": ("scale/vocabulary[embeddings-bfloat16]", "token ids are held in 16 bits"),
    "HeadOf17Bits": ("scale/vocabulary[logits-bfloat16]", f"^linear .* {LIMIT}"),
    "RowsOf12Bits": ("scale/tokens[uncached-bfloat16]", f"8,200 tokens, .* {FEW_BITS}"),
    "GeluOf4096Rows": ("scale/tokens[uncached-bfloat16]", f"^gelu, .* {LIMIT}"),
    "ExpertsHaveACapacity": ("scale/tokens[uncached-bfloat16]", f"^routed_experts, .* {LIMIT}"),
    "ForgetsAt1024": ("scale/tokens[recurrent-bfloat16]", "^gated_delta, .* position 10"),
    "TablesOf256Sequences": ("scale/sequences[paged-bfloat16]", f"1,030 sequences, .* {FEW_BITS}"),
    "SumsInItsDtype": ("scale/inputs[long_sum-bfloat16]", "running sum is kept in 16 bits"),
    "NormsOneBlock": ("scale/width[norms-bfloat16]", f"^rms_norm, .* {LIMIT}"),
    "OverflowsTheMean": ("scale/width[norms-float16]", "^layer_norm, .* sum is kept in 16 bits"),
    "SiluOf16384Columns": ("scale/width[elementwise-bfloat16]", f"^silu, .* {LIMIT}"),
    "ExpertsOf8192": ("scale/inner[mixtures-bfloat16]", f"^experts .* {LIMIT}"),
    "Has64Heads": ("scale/heads[paged-71/1]", f"^attention .* {LIMIT}"),
    "SinksOf32Heads": ("scale/heads[paged-72/72]", f"^sink_attention, .* {LIMIT}"),
    "ConvOf8192Columns": ("scale/heads[recurrent-128/8]", f"^causal_conv, .* {LIMIT}"),
    "HeadNormOf256": ("scale/head_size[by_head-bfloat16]", f"^head_rms_norm, .* {LIMIT}"),
    "LatentsOf256": ("scale/head_size[paged-bfloat16]", f"^latent_attention, .* {LIMIT}"),
    "StatesOf128": ("scale/head_size[recurrent-bfloat16]", f"^ssm_scan, .* {LIMIT}"),
    "Routes256Experts": ("scale/experts[bfloat16]", "^route, .* id is held in 8 bits"),
    "AdaptersOf8Bits": ("scale/lora[adapters-bfloat16]", f"^lora, .* {FEW_BITS}"),
    "ReachInBfloat16": ("tower/large_tile[range_attention]", FEW_BITS),
    "EncodesFirst2048": ("tower/large_tile[encoder_attention]", "a part of a long sequence"),
    "KeepsStateInItsDtype": ("magnitudes/state[ssm_scan-bfloat16]", "not in float32"),
    "CachesInFloat16": ("magnitudes/beyond_float16[bfloat16]", "passes through float16"),
    "TurnsNeighbours": ("ops/rope[bfloat16]", "rope is interleaved"),
    "OverflowsSquares": ("ops/rms_norm[float16]", "squares overflow float16"),
    "OneRopeTable": ("layers/twins[uncached]", "^rope, .* one Rope.frequencies, or one table"),
    "OneSoftCap": ("layers/twins[uncached]", "^soft_cap, .* one SoftCap.cap"),
    "ReadsBfloat16AsFloat16": ("layers/stored_in[bfloat16-float16]", "read as another dtype's"),
    "RepeatsLast": ("sampling/penalties", "repetition_penalty comes before presence_penalty"),
    "CutsSeeds": ("sampling/same_as_reference[256]", "the seed is cut to 32 bits"),
    "DrawsOf16Bits": ("sampling/high_token_ids", f"A high id can win.* {FEW_BITS}"),
    "RanksOf16Bits": ("sampling/large_vocabulary", f"^ranks .* {FEW_BITS}"),
    "KeepsTop1024": ("sampling/large_vocabulary", "top_p=0.9.* only the likeliest few"),
    "RemembersLast8192": ("sampling/long_history", "The first token of a long prompt counts"),
    "MasksOf8Bits": ("sampling/many_draws", FEW_BITS),
    "Refers256Draws": ("overlap/many_references", "reaches each of 1030 draws"),
    "DropsAPartialPart": ("scale/context[float32]", "position 131070 .* split softmax"),
    "DropsFirstKeys": ("scale/context[float32]", "^attention .* split softmax"),
    "JoinsTheFirstHead": ("scale/grouped_context", "among heads or sequences"),
    "JoinsOneSequence": ("scale/grouped_context", "among heads or sequences"),
    "WindowOf16Bits": ("scale/grouped_context", "^window_attention, "),
    "SumsWeightsInFloat16": ("scale/even_context[float32]", "kept in 16 bits"),
    "Continues512": ("scale/tokens[paged-float32]", r"^attention .* step of 77\+"),
    "WrongAt128Rows": ("scale/tokens[uncached-float32]", "Linear.bias is ignored"),
    "WrongIfLarge": ("scale/aligned[float32]", "Linear.bias is ignored"),
    "Has64Layers": ("scale/layers", "a table of layers"),
    "Counts1024Steps": ("scale/steps", "a counter of steps"),
    "OverflowsTheCap": ("magnitudes/attention_scores[float32]", "^capped_attention, .* tanh"),
    "OverflowsSoftplus": ("magnitudes/gates[ssm_scan]", "exp overflows in a softplus"),
    "Sees127Ahead": ("steered/large_image", "the reach ahead"),
    "ExpertsKnowOnlySilu": ("ops/expert_activation[relu-experts]", "^experts with relu"),
    "AlwaysNormalises": ("ops/route_without_groups", "^route without groups"),
    "RopeFromItsBase": ("ops/rope_of_any_frequencies", "follow from no base"),
    "GreedyIfCold": ("sampling/extreme_draws", "temperature is ignored"),
    "NeverRewards": ("sampling/penalties", "below 1 is a bonus"),
    "Has300Biases": ("sampling/many_tokens", "Every bias counts"),
}
MEMORY = {
    "CountsHalfTheWeights": ("memory/weights_are_counted[linear]", "the weights alone take"),
    "CountsOnlyWeights": ("memory/working_memory_is_counted", "must count the working memory"),
    "CountsOnlyAttention": ("memory/every_cache_is_counted", "every op with a Paged cache"),
    "KeepsASecondCopy": ("memory/measured[weights]", "too little for the weights"),
    "PadsTheCache": ("memory/measured[cache]", "too little for the cache"),
    "ExpandsQuantized": ("memory/keeps_quantized[int]", "expanded to floats at load"),
    "FreesNothing": ("memory/close_frees[linear]", r"close\(\) must drop"),
    "KeepsTheCache": ("memory/close_frees[linear]", r"close\(\) must drop"),
    "KeepsEveryResult": ("memory/steps_free", "Each step leaves"),
    "CountsNoExperts": ("memory/weights_are_counted[experts]", "the weights alone take"),
    "CountsNoEmbedding": ("memory/weights_are_counted[embed]", "the weights alone take"),
    "HalvesWindows": ("memory/every_cache_is_counted", r"Footprint.windows\["),
}
PARTS = {
    ("worker", "scale"): SCALE,
    ("worker", "memory"): MEMORY,
    ("worker", "steered"): STEERED,
    ("worker", "ops"): NEWER_OPS,
    ("attention", "attention"): ATTENTION,
    ("generator", "generators"): GENERATORS,
    ("communicator", "communicators"): COMMUNICATORS,
    ("worker", "workers"): WORKERS,
}
FAULTS = [
    pytest.param(
        {part: f"tests.conformance.faulty.{module}:{name}"},
        *expected,
        id=name,
        marks=[pytest.mark.slow] * (name in SLOW or faults in (SCALE, MEMORY)),
    )
    for (part, module), faults in PARTS.items()
    for name, expected in faults.items()
]


@pytest.mark.parametrize(("parts", "check", "message"), FAULTS)
def test_a_fault_is_caught_and_named(results, parts, check, message):
    result = results(check, **parts)[check]
    assert result.outcome == "fail"
    assert re.search(message, result.message), result.message


def test_the_faulty_attentions_start_from_a_sound_one(results):
    checks = [
        check for check, _ in ATTENTION.values() if not re.search("windows|magnitudes", check)
    ]
    found = results(*checks, attention="tests.conformance.faulty.attention:Plain")
    assert {result.outcome for result in found.values()} == {"pass"}


def test_ranks_that_hang_are_ended_at_the_deadline(results, monkeypatch):
    monkeypatch.setattr(ranks, "DEADLINE", 0.5)
    before = set(psutil.Process().children())
    found = results("collectives", communicator="tests.conformance.faulty.communicators:Hangs")
    assert all("still running after 0.5 s" in result.message for result in found.values())
    assert set(psutil.Process().children()) <= before

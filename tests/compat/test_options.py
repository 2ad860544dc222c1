"""`EngineArgs`, vLLM's ways of writing flags, and the options that core has no field for."""

import argparse
import dataclasses
import json
import pickle
import shlex

import pytest

from core import LLM, AsyncEngineArgs, EngineArgs, FlexibleArgumentParser, SamplingParams, cli
from core import vllm_options as tables
from core.cli import serve
from core.config import EngineConfig
from core.entrypoints.serving.options import ServerOptions


def parse(line):
    return EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(shlex.split(line))


@pytest.fixture
def served(monkeypatch, capsys):
    """The engine's options for a command line, or its error."""
    calls = []
    monkeypatch.setattr(serve, "serve", lambda config, _: calls.append(config))

    def run(line):
        status = cli.main(["serve", "M", *shlex.split(line)])
        return capsys.readouterr().err if status else calls.pop()

    return run


def test_engine_args_is_a_dataclass_of_the_options(caplog):
    given = EngineArgs("M", max_model_len=8, hf_token="secret")
    given.seed = 3
    given.hf_overrides["a"] = 1
    changed = dataclasses.replace(given, dtype="float32")
    assert vars(changed) == dataclasses.asdict(changed) == vars(given) | {"dtype": "float32"}
    assert pickle.loads(pickle.dumps(given)) == given != changed
    assert (given.tensor_parallel_size, EngineArgs().hf_overrides) == (1, {})
    options = {"max_model_len": 8, "hf_token": "secret", "seed": 3, "hf_overrides": {"a": 1}}
    assert given.create_model_config().model_dump() == vars(EngineConfig(model="M", **options))
    assert not caplog.messages and "secret" not in repr(given) and AsyncEngineArgs is EngineArgs
    with pytest.raises(ValueError, match="did you mean 'max_model_len'"):
        EngineArgs("M", max_model_length=8)


@pytest.mark.parametrize("kind", [FlexibleArgumentParser, argparse.ArgumentParser])
def test_a_script_adds_flags_of_its_own_on_either_side(kind, tiny_folder):
    parser = kind()
    parser.add_argument("--seed", type=int, default=7)
    EngineArgs.add_cli_args(parser).set_defaults(model=tiny_folder, enforce_eager=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--num_prompts", type=int)
    line = "--max-model-len 1k -tp 1 --gpu-memory-utilization .5 --num_prompts 2"
    args = parser.parse_args(line.split())
    assert (args.max_model_len, args.tensor_parallel_size, args.num_prompts) == (1000, 1, 2)
    assert (args.gpu_memory_utilization, args.pipeline_parallel_size, args.seed) == (0.5, 1, 7)
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(args))
    assert (llm.device, llm.llm_engine.model_config.max_model_len) == ("cpu", 1000)


def test_flags_that_are_left_out_change_nothing(caplog):
    assert vars(EngineConfig(**vars(parse("--model M")))) == vars(EngineConfig(model="M"))
    assert not caplog.messages


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--hf-overrides.a_b.c 1 --hf_overrides.a_b.d=x=y", {"a_b": {"c": 1, "d": "x=y"}}),
        ("""--hf-overrides.b -1.5 --hf-overrides '{"a": 1}' """, {"a": 1, "b": -1.5}),
        ("--hf-overrides.a+ x,y --hf-overrides.a+=z", {"a": ["x", "y", "z"]}),
        ("--hf-overrides.a 2K --hf-overrides.b '[null]'", {"a": 2048, "b": [None]}),
        ("--hf-overrides.a 1 --hf-overrides.a.b true", {"a": {"b": True}}),
    ],
)
def test_dotted_flags_make_json(line, expected, served):
    assert parse(line).hf_overrides == served(line).hf_overrides == expected
    assert parse("").hf_overrides == {}


def test_a_dotted_flag_may_be_a_scripts_own():
    parser = FlexibleArgumentParser()
    parser.add_argument("--extra", type=json.loads)
    parser.add_argument("words", nargs="*")
    args = parser.parse_args(["--extra.a", "1", "--", "--extra.b"])
    assert (args.extra, args.words) == ({"a": 1}, ["--extra.b"])


@pytest.mark.parametrize(
    "line",
    ["-cc.mode", "-cc.mode --seed 1", "-cc..a 1", "--enforce-eager.a 1", f"-cc{'.a' * 2000} 1"],
    ids=lambda line: line[:20],
)
def test_a_broken_dotted_flag_is_named(line, capsys):
    with pytest.raises(SystemExit):
        parse(line)
    assert "error: argument -" in capsys.readouterr().err


def test_a_recipe_has_its_effect_and_one_notice(served, caplog):
    config = served("""-sc.method ngram --spec-tokens 3 --limit-mm-per-prompt.image 0 -cc.mode=0
        -ep --moe-backend marlin --disable-flashinfer-autotune --disable-prefix-caching -n 1
        --cudagraph-capture-sizes 1 2 --kv-cache-dtype bfloat16 -sc.enforce_eager true -dp 2 -dpl 2
        --no-enable-prompt-embeds --device-memory-utilization 0.5 -asc 2 -O 3""")
    assert config.speculative_config == {"method": "ngram", "num_speculative_tokens": 3}
    assert (config.max_images, config.enable_prefix_caching) == (0, False)
    assert (config.gpu_memory_utilization, config.data_parallel_size) == (0.5, 2)
    assert caplog.messages == [
        "These flags have no effect in core: --api-server-count, --compilation-config, "
        "--cudagraph-capture-sizes, --disable-flashinfer-autotune, --enable-expert-parallel, "
        "--kv-cache-dtype=bfloat16, --moe-backend, --optimization-level, "
        "--speculative-config.enforce-eager"
    ]


def test_a_config_file_takes_the_same_spellings(served, tmp_path):
    lines = "hf-overrides.Rope_theta: 5", "hf-overrides.b: true", "disable_prefix_caching: true"
    (tmp_path / "c").write_text("\n".join([*lines, "enable-flashinfer-autotune: false"]))
    config = served(f"--config {tmp_path / 'c'}")
    assert config.hf_overrides == {"Rope_theta": 5, "b": True} and not config.enable_prefix_caching


@pytest.mark.parametrize(
    "line",
    [
        *["--nnodes 2", "--headless", "--code-revision abc", "--middleware a.B", "--device-ids 0"],
        *["--logits-processors a b", "--disable-sliding-window", "--tool-parser-plugin p.py"],
        *["--kv-transfer-config.password hidden", "--data-parallel-size-local 2"],
        *["--mamba-ssm-cache-dtype float16", "--exclude-tools-when-tool-choice-none"],
    ],
)
def test_a_feature_that_core_lacks_is_refused_by_name(line, served):
    error, flag = served(line), line.split()[0].partition(".")[0]
    assert f"core serve: {flag} " in error and "is not supported; leave it out, as core" in error
    assert "did you mean" not in error and "hidden" not in error


@pytest.mark.parametrize(
    "options",
    [
        {"attention_config": {"use_non_causal": True}},
        {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}},
        {"speculative_config": {"method": "ngram", "rejection_sample_method": "synthetic"}},
        {"spec_tokens": 2, "speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"kv_cache_dtype": "bfloat16", "dtype": "float32"},
        {"reasoning_parser": "qwen3"},
    ],
    ids=str,
)
def test_nothing_that_changes_results_is_ignored(options):
    with pytest.raises(ValueError, match=r"not supported|disagree|kv_cache_dtype"):
        EngineConfig(model="M", **options)


def test_each_option_is_in_one_place():
    engine = [*tables.IDLE.values(), *tables.LACKING.values(), tables.SHORTHANDS]
    server = [tables.SERVER_IDLE, *tables.SERVER_LACKING.values()]
    for groups in [*engine, *server], [*server, ServerOptions.model_fields]:
        names = [name for group in [*groups, EngineConfig.model_fields] for name in group]
        assert len(names) == len(set(names))
    assert tables.SWITCHES | tables.LISTS <= tables.ENGINE_OPTIONS | serve.UNLISTED


def test_sampling_fields_that_core_lacks():
    assert SamplingParams(extra_args={}, skip_clone=True, stream_interval=2) == SamplingParams()
    for name in "thinking_token_budget", "logprob_token_ids", "extra_args":
        with pytest.raises(ValueError, match=f"{name}=5 is not supported"):
            SamplingParams(**{name: 5})

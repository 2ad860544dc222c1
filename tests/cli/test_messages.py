"""Under the `core` command, messages name flags and not Python arguments."""

import pytest

from core.cli import parser_of
from core.cli.messages import FlagFormatter


def translated(message, typed=()):
    return FlagFormatter(parser_of("generate")._option_string_actions, typed).translate(message)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("set tensor_parallel_size to one of 1, 3", "set --tensor-parallel-size to one of 1, 3"),
        (
            "raise max_model_len=2048, or max_tokens.",
            "raise --max-model-len 2048, or --max-tokens.",
        ),
        ("LLM: enable_lora=True is not supported", "--enable-lora is not supported"),
        ("set batch_invariant=False", "set --no-batch-invariant"),
        ('on this device, try dtype="float32"', 'on this device, try --dtype "float32"'),
        ("pass the model's name as tokenizer=", "pass the model's name as --tokenizer"),
        ("the model's max_model_len is the draft's", "the model's --max-model-len is the draft's"),
        ("chat_template='a max_tokens b' is bad", "--chat-template 'a max_tokens b' is bad"),
    ],
)
def test_options_become_flags(message, expected):
    assert translated(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "/data/max_model_len/config.json does not exist",
        "download_dir/config.json and chat_template.jinja are empty",
        "the key 'a max_model_len b' is unknown",
        "my_max_model_len and max_model_len-2 are not options",
        "check rope_theta=5 and the tokenizer",
        "generation_config.json has top_p=5 and presence_penalty",
    ],
)
def test_paths_quotations_and_other_names_stay(message):
    assert translated(message) == message


def test_what_the_user_typed_stays():
    message = "a max_tokens b does not exist; check download_dir"
    assert translated(message, ["a max_tokens b", "_"]).startswith("a max_tokens b does not exist")
    assert translated(message, ["a max_tokens b", "_"]).endswith("check --download-dir")

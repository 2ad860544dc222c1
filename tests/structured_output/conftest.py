import json

import pytest
import tokenizers
from tokenizers import decoders, normalizers
from transformers import PreTrainedTokenizerFast

from core import LLM
from core.testing.models import tiny_model

WORDS = ["▁", "a", "b", "y", "e", "s", "▁a", "ab", "ye", "yes", "▁▁", '"', ":", '":', "é"]
MERGES = [("▁", "a"), ("a", "b"), ("y", "e"), ("ye", "s"), ("▁", "▁"), ('"', ":")]


@pytest.fixture(scope="session")
def pieces_folder(tmp_path_factory):
    """A random Llama with 333 logits, 276 tokens in the style of SentencePiece, and two ends."""
    folder = tmp_path_factory.mktemp("pieces")
    tiny_model("llama", folder)
    names = ["<unk>", "<s>", "</s>", "<|eot|>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    vocabulary = {name: token for token, name in enumerate(names)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, MERGES, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(names[:4])
    backend.add_tokens(["<call>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))
    return folder


@pytest.fixture(scope="session")
def pieces(pieces_folder):
    return LLM(pieces_folder, device="cpu", max_logprobs=-1)

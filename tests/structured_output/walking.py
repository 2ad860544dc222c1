"""Texts through a grammar, on a small vocabulary and with no model."""

import functools
import random

from core.engine.structured_output import Matcher, matcher, to_lark
from core.sampling_params import StructuredOutputsParams

PIECES = ['{"', '":', '","', '["', '"]', '"}', "],", "},", ",1", "true", "false", "null", "\\u00"]
TOKENS = [*(bytes([byte]) for byte in range(255)), *map(str.encode, PIECES)]
CLOSERS = {token for token, text in enumerate(TOKENS) if set(text) & set(b'"]},')}


@functools.cache
def compiler():
    return matcher._Compiler(TOKENS, {})


def start(**constraint):
    source = compiler().prepare(to_lark(StructuredOutputsParams(**constraint)))
    return Matcher(compiler().compile(source))


def allowed(text):
    bits = int.from_bytes(text.allowed, "little")
    return [token for token in range(len(TOKENS)) if bits >> token & 1]


def takes(state, token):
    """Moves on by a token, if that may come next."""
    fits = state.allowed[token // 8] >> token % 8 & 1 and state.admit(token)
    if fits:
        state.advance(token)
    return fits


def accepts(text, **constraint):
    state = start(**constraint)
    return all(takes(state, byte) for byte in text.encode()) and state.complete


def walk(rng: random.Random, longest=150, **constraint):
    """A random text that the grammar calls complete; None if it grew too long.

    It favours a few characters, so that keys and items would often repeat. A dead end fails.
    """
    state, tokens = start(**constraint), []
    while len(tokens) < longest:
        options = allowed(state)
        if state.complete and (not options or rng.random() < 0.4):
            return b"".join(TOKENS[token] for token in tokens).decode()
        assert options, f"A dead end after {b''.join(TOKENS[token] for token in tokens)}"
        favoured = rng.choice([CLOSERS, CLOSERS, set(b"ab01"), set(b"\\u.e-09"), set()])
        token = rng.choice([each for each in options if each in favoured] or options)
        if takes(state, token):
            tokens.append(token)
    return None

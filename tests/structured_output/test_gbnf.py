"""GBNF means what it means to llama.cpp: each sentence of the grammar, and no other text."""

import itertools
import random

import pytest

from core.engine.structured_output import to_lark
from core.sampling_params import StructuredOutputsParams
from tests.structured_output.walking import accepts

LONGEST = 4
TEXTS = ["".join(t) for n in range(LONGEST + 1) for t in itertools.product("abc", repeat=n)]
RULES = ["root", "start", "Start"]


def joined(first, second):
    return {one + other for one in first for other in second if len(one + other) <= LONGEST}


def random_expression(rng, depth):
    """Its GBNF, and a function from the rules' sentences so far to its own."""
    kind = rng.choice(
        ["text", "class", "rule", *(["series", "series", "or", "repeat"] * 2 * bool(depth))]
    )
    if kind == "text":
        text = "".join(rng.choices("abc", k=rng.randint(0, 2)))
        return f'"{text}"', lambda _: {text}
    if kind == "class":
        written, members = rng.choice(
            [("[ab]", "ab"), ("[^a]", "bc"), (".", "abc"), ("[b-c]", "bc")]
        )
        return written, lambda _: set(members)
    if kind == "rule":
        name = rng.choice(RULES)
        return name, lambda known: known[name]
    (one, first), (other, second) = (random_expression(rng, depth - 1) for _ in range(2))
    if kind == "series":
        return f"{one} {other}", lambda known: joined(first(known), second(known))
    if kind == "or":
        return f"({one} | {other})", lambda known: first(known) | second(known)
    sign, least, most = rng.choice(
        [("*", 0, 5), ("+", 1, 5), ("?", 0, 1), ("{2}", 2, 2), ("{1,2}", 1, 2)]
    )

    def repeated(known):
        powers = itertools.accumulate([first(known)] * most, joined, initial={""})
        return set().union(*list(powers)[least:])

    return f"({one}){sign}", repeated


def check_random_grammar(seed):
    """Returns whether the grammar has a sentence."""
    rng = random.Random(seed)
    rules = {name: random_expression(rng, 3) for name in RULES}
    known = {name: set() for name in RULES}
    while (more := {name: rules[name][1](known) for name in RULES}) != known:
        known = more
    grammar = "\n".join(f"{name} ::= {rules[name][0]}" for name in RULES)
    if known["root"]:
        assert {text for text in TEXTS if accepts(text, grammar=grammar)} == known["root"], grammar
    return bool(known["root"])


def test_random_grammars_against_their_enumerated_sentences():
    assert sum(map(check_random_grammar, range(150))) > 80


SUMS = r"""
root ::= (sum "\n")+
sum ::= atom ("+" atom)*
atom ::= digits | "(" sum ")"
digits ::= [0-9]+ gap
gap ::= [ \n]*
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (SUMS, ["1+2\n", "(1 \n+(22))\n3\n\n"], ["1+2", "(1\n"]),
        ('root ::= | "a" # Or nothing.\n  "b"', ["", "ab"], ["a"]),
        (r'root ::= [\]\-\x41-] "\"\U0001F355" [+-]{ 2, }', [']"🍕+-+', '-"🍕--'], ['B"🍕++']),
        ("root ::= <[97]> !<[98]>* <[98]>", ["accb"], ["abb", "b"]),
    ],
)
def test_what_a_grammar_allows(grammar, good, bad):
    assert [text for text in good + bad if accepts(text, grammar=grammar)] == good


def test_a_string_stays_one_lexeme_beside_keys_that_begin_alike():
    grammar = r"""
    root ::= "{" ws "\"name\"" ":" ws string ("," ws "\"next\"" ":" ws root)? "}"
    string ::= "\"" [^"]* "\"" ws
    ws ::= [ \n]*
    """
    rules = to_lark(StructuredOutputsParams(grammar=grammar)).splitlines()
    assert len([line for line in rules if line.startswith("r")]) <= 4  # Masks would be slow else.

"""Random schemas, each with a function that makes values which are likely to satisfy it."""

import json

NAMES = ["a", "b", "ab", "é", "a/b", 'q"', "🍕"]
LETTERS = 'ab1 é東🍕/"\\\n<\x7f'
BOUNDS = [-1000, -2.5, -1, -0.001, 0, 1e-7, 0.1, 0.5, 1, 1.5, 10, 99.99, 1e17, 2**63 - 1]
NUMBERS = [*BOUNDS, -0.3, 1e-05, 2.5e-07, 0.25, 3, 7, 12.0, 100, 1234.5, 1.5e20, -(2**63), 1e-300]
PATTERNS = {
    "^[ab]+$": "ab",
    "é": "aé",
    r"^\w{1,2}/.$": ["a/é", "b1/🍕"],
    r"^[^[\]\s]*$": "ab東🍕/",
    r"^(a|b$)": "ab",
    r"(^|/)1": "1/a",
    r"^(?!a)(?=.*1).+$": "b1é",
    r"^\W\D$": ["/é", '"\n'],
    "^[一-龥\U0001f300-\U0001f5ff]+$": "東🍕",
}


def maybe(rng, **keywords):
    return {name: value for name, value in keywords.items() if rng.random() < 0.35}


def number(rng, _):
    low, high = sorted(rng.sample(BOUNDS, 2))
    schema = {"type": rng.choice(["number", "number", "integer"])}
    schema |= {rng.choice(["minimum", "exclusiveMinimum"]): low} if rng.random() < 0.7 else {}
    schema |= {rng.choice(["maximum", "exclusiveMaximum"]): high} if rng.random() < 0.7 else {}
    if rng.random() < 0.15:
        step = rng.choice([2, 3, 0.5, 0.25])
        schema |= {"multipleOf": step, "minimum": max(low, -99), "maximum": min(high, 99)}
        written = int if schema["type"] == "integer" else float
        return schema, lambda: written(rng.randint(-9, 9) * step)
    values = [n for n in NUMBERS if type(n) is int or schema["type"] == "number"]
    return schema, lambda: rng.choice(values)


def string(rng, _):
    schema = {"type": "string"} | maybe(rng, minLength=1, maxLength=rng.randint(1, 4))
    letters = LETTERS
    if rng.random() < 0.5:
        schema["pattern"], letters = rng.choice(list(PATTERNS.items()))
    count = (lambda: 1) if isinstance(letters, list) else (lambda: rng.randint(0, 4))
    return schema, lambda: "".join(rng.choices(letters, k=count()))


def constant(rng, _):
    values = rng.sample([*NAMES, 1, 2.5, 1e-05, True, None, [1, "é"], {"é": [None]}], 3)
    kinds = [{"enum": values}, {"const": values[0]}, {"type": ["boolean", "null"]}]
    return rng.choice(kinds), lambda: rng.choice([*values, False])


def array(rng, depth):
    (items, item), (first, leading) = part(rng, depth - 1), part(rng, depth - 1)
    schema = {"type": "array", "items": items}
    schema |= maybe(rng, minItems=1, maxItems=rng.randint(1, 4), prefixItems=[first])
    schema |= {"uniqueItems": True} if rng.random() < 0.5 else {}
    makers = [leading if "prefixItems" in schema else item, item, item]
    return schema, lambda: [make() for make in makers[: rng.randint(0, 3)]]


def record(rng, depth):
    parts = {name: part(rng, depth - 1) for name in rng.sample(NAMES, rng.randint(0, 3))}
    others, other = part(rng, depth - 1)
    schema = {"type": "object", "properties": {name: parts[name][0] for name in parts}}
    schema["required"] = [name for name in parts if rng.random() < 0.5]
    schema["additionalProperties"] = rng.choice([False, False, True, others])
    schema |= maybe(rng, minProperties=1, maxProperties=rng.randint(1, 3))
    schema |= maybe(rng, patternProperties={rng.choice(["^[ab]$", "^a", "é"]): others})
    if rng.random() < 0.2:
        schema["propertyNames"] = rng.choice([{"enum": NAMES[:4]}, {"maxLength": 2}])

    def make():
        value = {name: parts[name][1]() for name in parts if rng.random() < 0.8}
        return value | {n: other() for n in NAMES if n not in parts and rng.random() < 0.1}

    return schema, make


def combination(rng, depth):
    (one, first), (other, second) = part(rng, depth - 1), part(rng, depth - 1)
    keyword = rng.choice(["anyOf", "anyOf", "oneOf", "allOf"])
    if keyword != "anyOf" and "object" in json.dumps(one) and "object" in json.dumps(other):
        keyword = "anyOf"  # Their properties would come in another order than a value's.
    return {keyword: [one, other]}, lambda: rng.choice([first, second])()


def part(rng, depth):
    kinds = [number, string, constant, *([array, record, record, combination] * 2 if depth else [])]
    return rng.choice(kinds)(rng, depth)

"""Seeded damage to bytes, text and JSON values. `FUZZ_SCALE=50` makes each run longer."""

import contextlib
import copy
import os
import random
import resource
import traceback

import psutil

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
ODD_VALUES = [
    None, True, False, 0, 1, -1, 3, 2**31, 2**63, 10**400, 0.5, -0.5, 1e-320, 1e308, float("inf"),
    float("nan"), "", "7", "x", "\0", "\ud800", [], [0], [-1, "x"], [[]], {}, {"x": {}},
]  # fmt: skip
ODD_BYTES = [b"\0", b"\xff", b"\x7f", b"\xff" * 4, b"\xff" * 7 + b"\x7f", b"\0" * 8]


@contextlib.contextmanager
def memory_cap(mebibytes=512):
    """Allocating that much more than the process has now raises `MemoryError`."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + (mebibytes << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def spliced(rng, data, fragments=ODD_BYTES):
    """Bytes or text, with a few parts overwritten, put in, repeated or dropped."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = (rng.randrange(len(data) + 1) for _ in range(2))
        new = rng.choice([rng.choice(fragments), data[other : other + rng.randrange(12)]])
        if isinstance(data, bytes) and rng.random() < 0.4:
            new = rng.randbytes(1)
        data = data[:at] + new + data[at + rng.choice([len(new), len(new), 0, 3]) :]
    return data


def altered(rng, value, odd=ODD_VALUES):
    """A copy of a JSON value, with a member or two replaced or dropped at any depth."""

    def places(holder):
        for key in holder if isinstance(holder, dict) else range(min(len(holder), 4)):
            yield holder, key
            if isinstance(holder[key], dict | list):
                yield from places(holder[key])

    value = copy.deepcopy(value)
    for _ in range(rng.choice([1, 1, 2])):
        holder, key = rng.choice(list(places(value)))
        holder[key] = copy.deepcopy(rng.choice(odd))
        if rng.random() < 0.1 and len(holder) > 1:
            del holder[key]
    return value


def fuzz(rounds, make, read):
    """`read(make(rng))` must return, or raise a plain `ValueError`. Both must happen."""
    rng, refused, faults = random.Random(0), 0, {}
    with memory_cap():
        for _ in range(rounds * SCALE):
            case = make(rng)
            try:
                read(case)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # A panic in Rust is no Exception.
                if is_refusal(error):
                    refused += 1
                else:
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    where = f"{place.filename}:{place.lineno}"
                    faults.setdefault(where, f"{where}: {error!r:.200} on {case!r:.1000}")
    assert not faults, "\n".join(faults.values())
    assert 0 < refused < rounds * SCALE


def is_refusal(error):
    """Whether core raised `error` on purpose, and not for lack of memory."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return (
        type(error) is ValueError
        and frame.f_globals["__name__"].startswith("core.")
        and not isinstance(error.__context__, MemoryError)
    )

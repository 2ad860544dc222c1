"""The generator: Gumbel noise that is the same function of seed and position on every backend."""

from __future__ import annotations

import math
import pkgutil
from collections.abc import Sequence

import numpy as np

from core.plugin import GeneratorFactory, PhiloxGenerator
from core.testing.conformance.check import CheckGroup, expect
from core.testing.conformance.device import Device
from core.testing.conformance.maths import Array
from core.testing.conformance.philox import KNOWN_ANSWERS, philox

group = CheckGroup("generator")

TOLERANCE = 1e-5


def _generator(device: Device) -> GeneratorFactory:
    generator: GeneratorFactory = pkgutil.resolve_name(device.backend.generator)()
    return generator


def _noise(
    generator: GeneratorFactory, seeds: Sequence[int], positions: Sequence[int], count: int = 259
) -> Array:
    noise = generator.noise(np.array(seeds, np.uint64), np.array(positions, np.int32), count)
    shape = (len(seeds), count)
    expect(
        noise.shape == shape and noise.dtype == np.float32,
        f"noise() gave {noise.dtype} {noise.shape}, not float32 {shape}",
    )
    return noise.copy()


@group.check()
def known_answers(device: Device) -> None:
    """Seed 1 at position 0 is a published vector. The others validate the suite's own Philox."""
    for counter, key, output in KNOWN_ANSWERS:
        expect(philox(counter, key) == output, "The suite's own Philox is wrong; report this bug")
    generator = _generator(device)
    for seed, position in (1, 0), (0, 0), (1, 7), (2**32 + 1, 7), (2**64 - 1, 2**31 - 1):
        words = [word for n in (1, 2, 3) for word in philox((n, position, 0, 0), (seed, 0))]
        wanted = [-math.log(-math.log(((word >> 40) + 0.5) / 2**24)) for word in words[:11]]
        found = _noise(generator, [seed], [position], len(wanted))[0]
        expect(
            np.allclose(found, wanted, 0, TOLERANCE),
            f"The noise for seed {seed} at position {position} is {found[:3]}..., but "
            f"Philox4x64-10 with the key (seed, 0) and the counters (1, position, 0, 0), (2, ...) "
            f"gives {np.array(wanted[:3])}...",
        )


@group.check()
def seed_and_position_matter(device: Device) -> None:
    for what, seeds, positions in [
        ("the seed", [1, 2], [5, 5]),
        ("the upper 32 bits of the seed", [1, 2**32 + 1], [5, 5]),
        ("the position", [1, 1], [5, 6]),
    ]:
        first, second = _noise(_generator(device), seeds, positions)
        expect((first != second).mean() > 0.9, f"The noise ignores {what}")


@group.check()
def rows_are_independent(device: Device) -> None:
    generator = _generator(device)
    alone = _noise(generator, [42], [9])[0]
    for when, noise in [
        ("on a second call", _noise(generator, [42], [9])[0]),
        ("in a batch with other rows", _noise(generator, [7, 42, 42, 8], [9, 3, 9, 1])[2]),
        ("from a new generator", _noise(_generator(device), [42], [9])[0]),
    ]:
        expect(
            np.array_equal(noise, alone),
            f"The same seed and position gave different noise {when}; rows must share no state",
        )


@group.check()
def distribution(device: Device) -> None:
    seeds, positions = np.indices((20, 20)).reshape(2, -1).tolist()
    noise = _noise(_generator(device), seeds, positions)
    expect(np.isfinite(noise).all(), "The noise is not all finite")
    quantiles = np.exp(-np.exp(-np.sort(noise.ravel().astype(np.float64))))
    distance = np.abs(quantiles - (np.arange(noise.size) + 0.5) / noise.size).max()
    expect(
        distance < 2.7 / math.sqrt(noise.size),  # Kolmogorov-Smirnov: p = 1e-6.
        f"The noise is not Gumbel: its mean is {noise.mean():.3f} and its std "
        f"{noise.std():.3f}, instead of 0.577 and 1.283",
    )


@group.check()
def same_as_reference(device: Device) -> None:
    rng = np.random.default_rng(0)
    seeds = rng.integers(2**64, size=50, dtype=np.uint64).tolist()
    positions = rng.integers(2**20, size=50).tolist()
    for count in 257, 453, 1256:
        found = _noise(_generator(device), seeds, positions, count)
        error = np.abs(found - _noise(PhiloxGenerator(), seeds, positions, count)).max()
        expect(
            error <= TOLERANCE,
            f"The noise is up to {error:.3g} away from that of core.plugin.PhiloxGenerator, so a "
            "seed would give different text here than on other backends",
        )

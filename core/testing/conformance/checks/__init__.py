"""Every check, a module for each part of the contract."""

from core.testing.conformance.checks import (
    attention,
    capabilities,
    collectives,
    encoder,
    generator,
    large_draws,
    layers,
    lifecycle,
    magnitudes,
    memory,
    models,
    named,
    ops,
    overlap,
    quantized,
    sampling,
    scale,
    state,
    steered,
    tower,
    updates,
    windows,
)

# From single parts to whole models, so that the first failure is the closest to its cause.
_ORDER = (
    lifecycle, ops, attention, windows, encoder, state, named, steered, tower, quantized,
    layers, updates, generator, sampling, large_draws, capabilities, overlap, scale, magnitudes,
    memory, collectives, models,
)  # fmt: skip
CHECKS = tuple(check for module in _ORDER for check in module.group.checks)

ON_RANKS = tuple(collectives.group.checks)
"""Multi-rank checks. They run first, since a device may be exclusive to one process once used."""

"""One piece of the graph on the device against the reference, both on the same inputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from core.errors import TooLittleMemory
from core.graph import ops
from core.plugin import Settings
from core.plugin.step import Floats, Ints
from core.testing.conformance.maths import ANGLE_ERROR
from core.testing.verify.findings import describe, frames_of
from core.testing.verify.pieces import Piece, Replayer, Values
from core.testing.verify.reference import Reference
from core.testing.verify.steps import SLICE, Steps
from core.testing.verify.tolerance import MARGIN, Tolerance, is_routed, relative_errors

PRODUCT_MARGIN = 2.0
"""A product of floats has less room, since it is summed in float32 and rounded once."""


@dataclass(frozen=True)
class Fault:
    piece: Piece
    what: str
    """The predicate of a sentence whose subject is the piece."""
    wrong: Ints
    tried: Ints
    """The rows that were compared, of which `wrong` are some."""
    traceback: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trials:
    reference: Reference
    settings: Settings
    one_rank: Replayer
    all_ranks: Replayer
    """For pieces of several nodes, which are sharded as the model is."""

    def rows(self, steps: Steps, few: bool) -> Ints:
        return steps.rows(self.settings.max_scored_rows, SLICE if few else None)

    def on_given_inputs(
        self, piece: Piece, values: Values, steps: Steps, expected: Floats | None = None
    ) -> Fault | None:
        """`expected` is the reference's value at every row, if that is known."""
        reference, precision = self.reference, self.reference.precision
        given = {source: precision.representable(values[source]) for source in piece.sources}
        rows = self.rows(steps, few=piece.end in reference.head.nodes)
        found = self._run(piece, given, steps, rows)
        if not isinstance(found, np.ndarray):
            return found
        wanted = reference.values(piece, given, steps, rows) if expected is None else expected[rows]
        errors = relative_errors(found, wanted)
        floor = np.full(len(rows), precision.unit, np.float32)
        if any(isinstance(node.op, ops.Rope) for node in piece.nodes):
            floor += steps.positions[rows] * np.float32(ANGLE_ERROR)
        is_product = [type(node.op) for node in piece.nodes] == [ops.Linear]
        in_floats = precision.integer_products.isdisjoint(piece.weights)
        margin = PRODUCT_MARGIN if is_product and in_floats else MARGIN
        # Alone, `Experts` routes by exactly the reference's scores, and so chooses as it does.
        routed = is_routed(piece.nodes) and (len(piece.nodes) > 1 or not piece.end.inputs[1:])
        if not _fault(piece, errors, Tolerance.around(floor, margin, routed=routed), steps, rows):
            return None  # Most ops are, which saves measuring what else they may round.
        jittered = {source: precision.jittered(value) for source, value in given.items()}
        noise = relative_errors(reference.noisy_values(piece, jittered, steps, rows), wanted)
        tolerance = Tolerance.around(np.maximum(noise, floor), margin, routed=routed)
        return _fault(piece, errors, tolerance, steps, rows)

    def on_small_inputs(self, piece: Piece, values: Values, steps: Steps) -> Fault | None:
        """A norm, on inputs of the size of its epsilon. On larger ones, any epsilon looks right."""
        if not isinstance(op := piece.end.op, ops.RmsNorm | ops.LayerNorm):
            return None
        [source] = piece.sources
        sizes = np.sqrt(np.square(values[source]).mean(1, keepdims=True)).clip(1e-30)
        small = values[source] / sizes * np.float32(max(op.eps**0.5, 1e-3))
        fault = self.on_given_inputs(piece, {source: small}, steps)
        hint = f", once its inputs are scaled down until its epsilon of {op.eps:g} matters"
        return fault and replace(fault, what=fault.what + hint)

    def from_the_start(
        self, piece: Piece, steps: Steps, expected: Floats, noise: Floats
    ) -> Fault | None:
        """A piece with no sources. Both arrays have only the `few` rows."""
        rows = self.rows(steps, few=True)
        found = self._run(piece, {}, steps, rows)
        if not isinstance(found, np.ndarray):
            return found
        floor = self.reference.precision.unit + steps.positions[rows] * np.float32(ANGLE_ERROR)
        tolerance = Tolerance.around(np.maximum(noise, floor), routed=is_routed(piece.nodes))
        return _fault(piece, relative_errors(found, expected), tolerance, steps, rows)

    def token_by_token(self, piece: Piece, values: Values, steps: Steps) -> Fault | None:
        """Whether the piece's bits change if each token has a step to itself."""
        given = {x: self.reference.precision.representable(values[x]) for x in piece.sources}
        rows = self.rows(steps, few=True)
        together, apart = (self._run(piece, given, each, rows) for each in (steps, steps.cut(1)))
        if not (isinstance(together, np.ndarray) and isinstance(apart, np.ndarray)):
            return None
        wrong = rows[(together != apart).any(1)]
        what = "gives other bits in a batch than token by token"
        return Fault(piece, what, wrong, rows) if len(wrong) else None

    def _run(self, piece: Piece, given: Values, steps: Steps, rows: Ints) -> Floats | Fault | None:
        """None if the piece cannot be tried, since it does not fit or cannot be sharded."""
        replayer = self.one_rank if len(piece.nodes) == 1 else self.all_ranks
        refusal = ValueError if replayer.config.tensor_parallel_size > 1 else TooLittleMemory
        if self.reference.precision.weight_bits.keys().isdisjoint(piece.weights):
            # Or the device would quantise the table of inputs, and a router that stands alone.
            config = replayer.config.model_copy(update={"quantization": None})
            replayer = Replayer(replayer.new_worker, config)
        parts: list[Floats] = []
        try:
            for part in replayer.by_step(piece, given, steps, rows):
                parts.append(part)
        except refusal:
            return None
        except Exception as error:  # Whatever a worker raises, it is what we came to find.
            done = sum(map(len, parts))
            wrong = rows[done : done + 1] if done < len(rows) else rows[-1:]
            return Fault(piece, f"raises {describe(error)}", wrong, wrong, frames_of(error))
        found = np.concatenate(parts)
        if found.shape != (shape := (len(rows), piece.end.width)):
            return Fault(piece, f"gives values of the shape {found.shape}, not {shape}", rows, rows)
        return found


def _fault(
    piece: Piece, errors: Floats, tolerance: Tolerance, steps: Steps, rows: Ints
) -> Fault | None:
    wrong = tolerance.exceeded(errors, steps.decodes[rows])
    if not wrong.any():
        return None
    if np.isinf(errors).any():
        return Fault(piece, "gives NaN or an infinity", rows[np.isinf(errors)], rows)
    what = (
        f"has a relative error of about {np.median(errors[wrong]):.2g}, where rounding explains "
        f"{tolerance.typical:.2g}"
    )
    return Fault(piece, what, rows[wrong], rows)

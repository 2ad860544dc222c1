"""Running a compiled graph again without tracing it again.

In its lazy mode torch-xla records every op of every step, only to find that it has compiled them
before. Its `torch.compile` backend avoids that, but copies the KV cache at each step. `Replay`
makes that backend's calls, and also donates the cache's memory to the graph's outputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from core_plugin_neuron.runtime import Xla

Values = tuple[Tensor, ...]
Forward = Callable[..., Values]


def can_replay(xla: Xla) -> bool:
    """`Replay` uses private calls, so it runs only on the torch-xla that it is tested with."""
    return xla.version.startswith("2.9.")


class Replay:
    """Like `forward`, for inputs of the shapes of `example`. It may write to any of `caches`.

    An update gives a weight another buffer, so each call looks those of `weights` up again.
    """

    def __init__(
        self,
        xla: Xla,
        caches: list[Tensor],
        forward: Forward,
        example: Values,
        weights: Sequence[Tensor] = (),
    ) -> None:
        self._native: Any = xla.module._XLAC
        self._weights = weights
        native = self._native
        self._materialise(example)
        native._xla_wait_device_ops([])  # Buffers are told apart only once they are filled.
        before = [cache.clone() for cache in caches]  # On XLA, this copies no data.
        try:
            outputs = forward(*example)
            written = native._check_tensor_need_materialization(caches)
            self._caches = list(itertools.compress(caches, written))
            # A graph gives each value once, and none that it was given, but named outputs may.
            given = set(map(id, example))
            computed = list({id(x): x for x in outputs if id(x) not in given}.values())
            known = [*map(id, computed), *map(id, example)]
            self._outputs = [known.index(id(x)) for x in outputs]
            old_caches = list(itertools.compress(before, written))
            self._compile([*self._caches, *computed], old_caches, example)
        finally:
            for cache, old in zip(caches, before, strict=True):  # Tracing must change none.
                native._replace_xla_tensor(cache, old)
            # The last collective's token would make this graph a part of the next.
            native._set_all_reduce_token(str(xla.module.device()), None)

    def __call__(self, *inputs: Tensor) -> Values:
        self._materialise(inputs)
        native, varying = self._native, [*self._caches, *inputs, *self._weights]
        arguments = [varying[each] if isinstance(each, int) else each for each in self._arguments]
        # Running destroys the old caches. So the run and the storing of the new caches are one call
        # into C, which Ctrl-C cannot interrupt.
        runs = map(native._run_cached_graph, [self._hash], [arguments])
        results = itertools.chain.from_iterable(runs)
        list(map(native._replace_xla_tensor, self._caches, results))
        known = [*results, *inputs]
        return tuple(known[place] for place in self._outputs)

    def _materialise(self, inputs: Values) -> None:
        """What a collective on the host gave may still await a cast or a slice."""
        if any(self._native._check_tensor_need_materialization(inputs)):
            self._native._xla_sync_multi(inputs, devices=[], wait=True, sync_xla_data=True)

    def _compile(self, results: list[Tensor], caches: list[Tensor], inputs: Values) -> None:
        native = self._native
        buffers = native._get_tensors_xla_device_data_node  # Their ids, and their tensors.
        varying = [*caches, *inputs, *self._weights]
        places = {buffers([x])[0][0]: place for place, x in enumerate(varying)}
        self._arguments: list[int | Tensor] = [
            places.get(key, constant) for key, constant in zip(*buffers(results), strict=True)
        ]
        """For each buffer that the graph reads: its place in `varying`, or a constant."""
        for cache in caches:
            native._set_buffer_donation(cache, True)
        donating = native._xla_get_enable_alias_with_buffer_donor_config()
        native._xla_set_enable_alias_with_buffer_donor_config(True)
        try:
            self._hash: bytes = native._get_graph_hash(results)
            native._xla_warm_up_cache(results, [])
        finally:
            native._xla_set_enable_alias_with_buffer_donor_config(donating)

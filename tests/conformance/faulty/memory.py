"""Workers that are wrong about their memory."""

from dataclasses import replace

from core.graph.ops import weights_of
from core.graph.rewrites import with_weights
from core.plugin import Weight
from core.reference import TorchWorker


def stating(footprint):
    """`footprint` gets the worker and its true footprint, and gives the fields to misstate."""

    class Worker(TorchWorker):
        def load(self, graph, settings):
            self.graph, found = graph, super().load(graph, settings)
            return replace(found, **footprint(self, found))

    return Worker


CountsHalfTheWeights = stating(lambda worker, _: {"fixed": worker.loaded_weight_bytes // 2})
CountsOnlyWeights = stating(lambda worker, _: {"fixed": worker.loaded_weight_bytes})
CountsOnlyAttention = stating(
    lambda worker, found: {
        "per_block": found.per_block * len(worker.graph.attentions) // len(worker.graph.caches)
    }
)


class KeepsASecondCopy(TorchWorker):
    def load(self, graph, settings):
        self.copies = [weight.read() + 1 for weight in graph.weights]
        return super().load(graph, settings)


class ExpandsQuantized(TorchWorker):
    def load(self, graph, settings):
        floats = with_weights(graph, lambda w: Weight.from_array(w.name, w.read_float32()))
        return super().load(floats, settings)


class PadsTheCache(TorchWorker):
    def start(self, blocks):
        super().start(2 * blocks)
        for tensor in self.cache_tensors:
            tensor.zero_()


class FreesNothing(TorchWorker):
    def close(self):
        pass


class KeepsTheCache(TorchWorker):
    def start(self, blocks):
        super().start(blocks)
        self.kept = self.cache_tensors


class KeepsEveryResult(TorchWorker):
    def load(self, graph, settings):
        self.kept = []
        return super().load(graph, settings)

    def forward(self, *arguments):
        self.kept.append(super().forward(*arguments))
        return self.kept[-1]


def leaving_out(name):
    def footprint(worker, found):
        own = [
            w for node in worker.graph.nodes if node.op.name == name for w in weights_of(node.op)
        ]
        return {"fixed": found.fixed - sum(4 * weight.size for weight in own)}

    return stating(footprint)


CountsNoExperts = leaving_out("experts")
CountsNoEmbedding = leaving_out("embed")
HalvesWindows = stating(lambda _, found: {"windows": {k: v // 2 for k, v in found.windows.items()}})

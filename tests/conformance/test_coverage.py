"""A new op cannot be left out of the checks of scale unnoticed."""

from core.graph import ops
from core.plugin import Graph
from core.testing.conformance.catalogue import PAGED, RECURRENT, UNCACHED, Catalogue, Sizes

ELSEWHERE = {
    *("encoder_attention", "range_attention", "pick_joined", "pick_mean"),  # The group "tower".
    *("all_reduce", "all_gather", "send", "receive"),  # The group "collectives".
    "output",  # The group "named".
    "add",  # It sums the catalogue's graphs.
    "transformers",  # A whole model.
}


def test_the_catalogue_has_every_op():
    catalogue = Catalogue(Sizes())
    graphs = [Graph.ending_at(catalogue.graph(name)) for name in UNCACHED + PAGED + RECURRENT]
    assert {node.op.name for graph in graphs for node in graph.nodes} == ops.OPS - ELSEWHERE

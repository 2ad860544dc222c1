"""Joining deltas as a client does."""

from typing import NamedTuple


class Message(NamedTuple):
    content: str = ""
    calls: tuple = ()
    reasoning: str = ""


def parse(plan, pieces):
    """The message that `pieces` make, checked to have come as deltas that a client can join."""
    parser = plan.parser()
    deltas = [parser.push(piece, last=i == len(pieces) - 1) for i, piece in enumerate(pieces)]
    calls, ids = [], set()
    for call in (call for delta in deltas for call in delta.calls):
        if call.index == len(calls):
            assert call.name and call.id and call.id not in ids
            ids.add(call.id)
            calls.append((call.name, call.arguments))
        else:
            assert (call.index, call.id, call.name) == (len(calls) - 1, None, None)
            calls[-1] = (calls[-1][0], calls[-1][1] + call.arguments)
    content = "".join(delta.content for delta in deltas)
    return Message(content, tuple(calls), "".join(delta.reasoning for delta in deltas))

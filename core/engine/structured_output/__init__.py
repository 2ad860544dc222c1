"""Structured output: which tokens keep a text within a schema, a regex or a grammar.

Every form is written as Lark, which llguidance compiles. A trial process imports this package
each time it starts, so nothing here imports numpy or pydantic.
"""

from core.engine.structured_output.lark import to_lark
from core.engine.structured_output.matcher import Grammar, Matcher
from core.engine.structured_output.schemas import json_expression

__all__ = ["Grammar", "Matcher", "json_expression", "to_lark"]

"""Structured output: token masks that hold a text to a schema, a regex or a grammar.

Every constraint is translated to Lark, which llguidance compiles. The sandbox process imports this
package each time it starts, so nothing here imports numpy or pydantic.
"""

from core.engine.structured_output.lark import to_lark
from core.engine.structured_output.matcher import Grammar, Matcher
from core.engine.structured_output.schemas import json_expression

__all__ = ["Grammar", "Matcher", "json_expression", "to_lark"]

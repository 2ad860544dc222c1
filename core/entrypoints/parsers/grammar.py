"""The Lark grammar, for llguidance, that constrains a reply to valid tool calls or content.

A tool enters the grammar only as JSON: its name as a string literal, and its schema after `%json`.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from core.engine.structured_output import json_expression, to_lark
from core.engine.structured_output.schemas import OWNER
from core.entrypoints.parsers.dialect import Vocabulary
from core.entrypoints.parsers.formats import ARGS, END_THINK, THINK, Thinking, ToolCallFormat
from core.entrypoints.parsers.tools import Tool, arguments_schema, spellings
from core.sampling_params import StructuredOutputsParams

ANY_OBJECT = {"type": "object"}


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""


class ReplyGrammar:
    """Each method gives a Lark expression, and adds the rules that it refers to."""

    def __init__(self, vocabulary: Vocabulary, form: ToolCallFormat, thinking: Thinking) -> None:
        self._vocabulary = vocabulary
        self._format = form
        self._thinking = thinking
        self._rules = {"TEXT": "/(?s:.*)/"}
        self._argument_rules: dict[str | None, str] = {}

    def lark(self, answer: str, *, free: bool = False) -> str:
        """The whole grammar: any reasoning, then `answer`, which if `free` starts with text."""
        if self._thinking is not Thinking.NO:
            reasoning = self._text_through("reasoning", END_THINK)
            if not free:  # Exactly what the parser drops, since content may start with a newline.
                reasoning += r' "\n\n"'
            if self._thinking is Thinking.IF_OPENED:
                # Lazy, or a lexeme of the answer that also matches it would carry on instead.
                self._rules["think[lazy]"] = _literal(THINK)
                opened = self._marker(THINK) if THINK in self._vocabulary.by_id else "think"
                reasoning = f"({opened} {reasoning})?"
            elif THINK in self._vocabulary.by_id:
                reasoning = f"{self._marker(THINK)}? {reasoning}"
            answer = f"{reasoning} ({answer})"
        rules = {"start": answer, **self._rules}
        return "".join(f"{name}: {body}\n" for name, body in rules.items())

    def content(self, structured: StructuredOutputsParams) -> str:
        """The user's own constraint, nested so that its names and options stay apart from ours."""
        try:
            self._rules["content"] = f"%lark {{\n{to_lark(structured)}\n}}"
        except ValueError as error:
            raise ValueError(f"The structured output is invalid: {error}") from None
        return "content"

    def calls(self, tools: Sequence[Tool], parallel: bool, *, chosen: bool) -> str:
        """Only tool calls. If the model has `chosen` to call, only strict schemas are enforced."""
        form = self._format
        opener, rest = self._marker(form.opener), self._after_opener(tools, parallel, chosen)
        if form.bare:  # Without its opener, a chosen call could not be told from JSON content.
            return f"{opener}{'?' if opener and not chosen else ''} {rest}"
        if parallel and form.closer:
            return f"{opener} {rest} ({_literal(form.separator)} {opener} {rest})*"
        return f"{opener} {rest}"

    def text_and_calls(self, tools: Sequence[Tool], parallel: bool) -> str:
        """Free text, in which a call, once begun, must be completed."""
        form = self._format
        rest = self._after_opener(tools, parallel and not form.bare, chosen=True)
        self._rules["begun"] = f"{self._text_through('opened', form.opener)} {rest}"
        aside = self._bare_calls([tool for tool in tools if tool.strict]) if form.bare else ""
        if parallel:
            return f"({aside} begun)* {aside} TEXT"
        return f"{aside} (begun | TEXT)"

    def _after_opener(self, tools: Sequence[Tool], parallel: bool, chosen: bool) -> str:
        form = self._format
        inline = form.listed and self._vocabulary.inline_calls
        calls = []
        for tool in tools:
            arguments = self._arguments(tool if tool.strict or not chosen else None)
            if inline:
                calls.append(f"{_literal(tool.name)} {self._marker(ARGS)} {arguments}")
            else:
                head = f'{{"name": {spellings(tool.name)[0]}, "{form.arguments_key}":'
                calls.append(f"{_literal(head)} {self._object_end(arguments)}")
        self._rules["call"] = " | ".join(calls)

        if form.closer:
            padding = _literal(form.padding)
            return f"{padding} call {padding} {self._marker(form.closer)}"
        separator = self._marker(form.opener) if inline else _literal(form.separator)
        several = f"call ({separator} call)*" if parallel else "call"
        if form.listed and not inline:
            # Some templates close each object with an id, and some put a space before the array.
            return f'/ ?\\[/ {several} "]"'
        return several

    def _object_end(self, arguments: str) -> str:
        identifier = r'/, "id": "[a-zA-Z0-9]{9}"/? ' if self._format.listed else ""
        return f'" " {arguments} {identifier}"}}"'

    def _arguments(self, tool: Tool | None) -> str:
        """The rule for the arguments of `tool`, or for any JSON object if it is None."""
        name = tool.name if tool else None
        if name not in self._argument_rules:
            rule = self._argument_rules[name] = f"arguments_{len(self._argument_rules)}"
            try:
                owner = {OWNER: f"the parameters of the tool {name!r}"}
                schema = arguments_schema(tool) | owner if tool else ANY_OBJECT
                self._rules[rule] = json_expression(schema)
            except ValueError as error:
                raise ValueError(f"The parameters of the tool {name!r}: {error}") from None
        return self._argument_rules[name]

    def _bare_calls(self, tools: Sequence[Tool]) -> str:
        """Add calls without a marker to `begun`. Returns text that only starts like a call.

        After `{"name": "`, the lexer takes the longest match, so a tool's name beats `NO_TOOL`,
        which in turn never swallows the start of another object.
        """
        self._rules |= {
            "BLANKS": r"/[ \t\r\n]*/",
            "COLON": 'BLANKS ":" BLANKS',
            "TYPE": r'"\"type\"" COLON "\"function\"" BLANKS "," BLANKS',
            "keyed[lazy]": r'TEXT "{" BLANKS TYPE* "\"name\"" COLON "\""',
            "NO_TOOL": r'/[^"{]+|"|\{[{\s]*[^"{\s]/',
        }
        key = _literal(f', "{self._format.arguments_key}":')
        calls = []
        for tool in tools:
            names = " | ".join(_literal(spelling[1:]) for spelling in spellings(tool.name))
            calls.append(f"({names}) {key} {self._object_end(self._arguments(tool))}")
        self._rules["begun"] += f" | keyed ({' | '.join(calls)})"
        return "(keyed NO_TOOL)*"

    def _marker(self, text: str) -> str:
        by_id = text in self._vocabulary.by_id
        return f"<[{self._vocabulary.ids[text]}]>" if by_id else _literal(text)

    def _text_through(self, rule: str, marker: str) -> str:
        """Text up to the first `marker`. The parser cannot tell its token from its spelling."""
        self._rules[f"{rule}[lazy]"] = f"TEXT {_literal(marker)}"
        by_id = marker in self._vocabulary.by_id
        return f"({rule} | TEXT {self._marker(marker)})" if by_id else rule

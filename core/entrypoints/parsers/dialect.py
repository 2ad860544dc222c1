"""A format's markers, such as `<tool_call>` and `<think>`, in one tokenizer's vocabulary."""

from __future__ import annotations

from core.entrypoints.parsers.formats import ARGS, END_THINK, THINK, Thinking, ToolCallFormat
from core.entrypoints.parsers.json_values import NESTING
from core.entrypoints.parsers.reader import Markers
from core.loader.tokenizer import Tokenizer


class Vocabulary:
    """The added tokens. A marker may be one of them, special or not, or else is ordinary text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.hf_tokenizer.added_tokens_decoder
        self.ids: dict[str, int] = {token.content: index for index, token in added.items()}
        self.special = {text for text, index in self.ids.items() if index in tokenizer.special_ids}
        spaced = {text for text, index in self.ids.items() if tokenizer.token_text(index) != text}
        self.by_id = self.special | spaced
        """Tokens that a grammar must name by id: special ones, and any with a leading space."""
        self.inline_calls = ARGS in self.ids
        """Mistral's models with this token write `name[ARGS]{...}`, and not a JSON array."""
        tags = {text for text in self.ids if text[:1] + text[-1:] == "<>"}
        self._turns = Markers((self.special | tags) - {THINK, END_THINK})

    def thinking_after(self, prompt: str, default: Thinking) -> Thinking:
        """Markers count only in the prompt's last turn, which no special token or tag follows."""
        opened, closed = prompt.rfind(THINK), prompt.rfind(END_THINK)
        last = max(opened, closed)
        if last < 0 or self._turns.pattern.search(prompt, last):
            return default
        if closed > opened:
            return Thinking.NO
        # Where turns are marked by plain text, this may be a user's mention of the marker.
        mentioned = prompt[opened - 1 : opened] == " " and prompt[opened:].strip() != THINK
        return default if mentioned else Thinking.YES


class Dialect:
    """The markers that the parser searches for. `calls` is None if no tool can be called."""

    def __init__(self, vocabulary: Vocabulary, calls: ToolCallFormat | None, reasons: bool) -> None:
        markers = [*(calls.markers if calls else ()), *((THINK, END_THINK) if reasons else ())]
        self.needs_special_tokens = not vocabulary.special.isdisjoint(markers)
        hidden = vocabulary.special if self.needs_special_tokens else set()
        self.openers = {calls.opener, "{" if calls.bare else ""} - {""} if calls else set()
        self.hidden = Markers(hidden)
        self.in_reasoning = Markers([END_THINK, calls.opener if calls else "", *hidden])
        self.in_content = Markers([*self.openers, *hidden])
        self.in_value = Markers([*NESTING, *(calls.markers if calls else ()), *hidden])

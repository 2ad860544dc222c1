"""Turning a conversation into a prompt, with the model's chat template."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, model_validator

from core.loader.chat_layouts import (
    Calls,
    CallWriter,
    Ids,
    Layout,
    Replies,
    System,
    Tools,
    plain_calls,
)
from core.loader.chat_messages import Message, images_of, read_conversation, stray_keys
from core.loader.chat_tracers import TRACER, TRACERS, ContentDropped, TracedChat
from core.loader.tokenizer import Tokenizer, read_template_file
from core.utils.locks import TRANSFORMERS
from core.utils.validation import Arguments

if TYPE_CHECKING:
    from core.loader.images.placeholders import Placeholders

log = logging.getLogger(__name__)

ContentFormat = Literal["auto", "string", "openai"]
OPEN_END = "core7c1f0e9aOpenEnd"
"""Marks the end of the last message, whose text may also occur in the markup after it."""


class ChatOptions(Arguments):
    label: ClassVar[str] = "chat"

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default={})
    chat_template_content_format: ContentFormat = "auto"
    mm_processor_kwargs: dict[str, Any] = Field(default={})

    @model_validator(mode="after")
    def _consistent(self) -> ChatOptions:
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("continue_final_message=True needs add_generation_prompt=False")
        return self


def read_template(template: str | os.PathLike[str] | None) -> str | None:
    """A template given as its text, or as the file that holds it."""
    if template is None:
        return None
    if not (isinstance(template, str | os.PathLike) and os.path.isfile(template)):
        if isinstance(template, str) and "{" in template:
            return template
        raise ValueError(f"chat_template={template!r:.200} is neither a file nor a Jinja template")
    text = read_template_file(Path(template))
    if not text.strip():
        raise ValueError(f"The chat template {template} is empty; save it again, or leave it out")
    return text


def render(
    tokenizer: Tokenizer,
    conversation: Any,
    template: str | None,
    options: ChatOptions,
    write_calls: CallWriter | None = None,
) -> str:
    """A prompt that holds every message, tool and document. Raises `ValueError` if there is none.

    With `write_calls`, tools that the template ignores are described in the system prompt.
    """
    return render_messages(
        tokenizer, read_conversation(conversation), template, options, write_calls
    )


def render_messages(
    tokenizer: Tokenizer,
    messages: list[Message],
    template: str | None,
    options: ChatOptions,
    write_calls: CallWriter | None,
    placeholders: Placeholders | None = None,
) -> str:
    """`render`, after `read_conversation`. Messages with images need `placeholders`."""
    if template is None and not tokenizer.chat_template:
        raise ValueError("This model has no chat template; pass chat_template, or use generate")
    if placeholders:
        escaped = functools.partial(_with_texts, placeholders.as_text)
        changes = {key: escaped(getattr(options, key)) for key in ("tools", "chat_template_kwargs")}
        messages, options = escaped(messages), options.model_copy(update=changes)
    elif images_of(messages):
        raise ValueError("This model takes no images here; give it only text")
    return _Renderer(tokenizer, template, options, write_calls, placeholders).prompt(messages)


def _with_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_with_texts(change, k): _with_texts(change, v) for k, v in value.items()}
    if isinstance(value, list):
        return [_with_texts(change, each) for each in value]
    return change(value) if isinstance(value, str) else value


class _Renderer:
    """Finds by trial renderings the layout in which a template keeps the whole conversation."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        options: ChatOptions,
        write_calls: CallWriter | None,
        placeholders: Placeholders | None,
    ) -> None:
        self._tokenizer, self._template, self._options = tokenizer, template, options
        self._tools = tool_schemas(options.tools or ())
        self._write_calls, self._placeholders = write_calls, placeholders

    def prompt(self, messages: list[Message]) -> str:
        if any(each["role"] == "developer" for each in messages) and not self._knows_developer():
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        layout = self._fitting_layout(messages)
        if self._options.continue_final_message:
            *texts, last = messages[-1]["content"]
            ending = [f"{last}{OPEN_END} "] if isinstance(last, str) else [last, f"{OPEN_END} "]
            messages[-1] = messages[-1] | {"content": [*texts, *ending]}
        text = self._apply(messages, self._tools, layout)
        self._check_stray_keys(messages, layout, text)
        return _cut_at_open_end(text) if self._options.continue_final_message else text

    def _fitting_layout(self, messages: list[Message]) -> Layout:
        """The least changed layout in which the template drops nothing."""
        trial = TracedChat(messages, self._tools, self._options.chat_template_kwargs)
        images = len(images_of(messages))
        formats = {"auto": [images > 0, images == 0], "string": [False], "openai": [True]}
        as_parts = formats[self._options.chat_template_content_format]
        failures: list[ValueError] = []

        @functools.cache
        def works(layout: Layout) -> bool:
            try:
                text = self._apply(trial.messages, trial.tools, layout, trial.variables)
                trial.check(text, layout.parts)
                self._check_images(text, images)
            except ValueError as error:
                failures.append(error)
                return False
            return True

        if works(as_given := Layout(as_parts[0])):
            return as_given
        # Some templates ignore tools, and others fail without them.
        listings = [Tools.DESCRIBED] * bool(self._tools and self._write_calls) + [Tools.AS_GIVEN]
        listings += [Tools.IN_SYSTEM] * bool(self._tools)
        for tools, parts in itertools.product(listings, as_parts):
            layout = Layout(
                parts,
                tools,
                Calls.RESULTS_FROM_USER,
                Ids.SHORT,
                System.FROM_USER,
                Replies.FILLED_IN,
            )
            if works(layout):
                for field in Layout._fields[1:]:
                    changes = [{field: choice} for choice in type(getattr(layout, field))]
                    layout = next(filter(works, (layout._replace(**each) for each in changes)))
                _warn_once(layout)
                return layout
        # Report what even the plainest layout drops; failing that, the template's own error.
        original, plainest = failures[:2]
        raise plainest if isinstance(plainest, ContentDropped) else original

    def _check_images(self, text: str, images: int) -> None:
        if self._placeholders and (count := text.count(self._placeholders.text)) != images:
            raise ContentDropped(
                f"The chat template writes {self._placeholders.text} {count} times for {images} "
                "image(s); put images in a user's message, or pass another chat template"
            )

    def _apply(
        self,
        messages: list[Message],
        tools: list[Any],
        layout: Layout,
        variables: dict[str, Any] | None = None,
    ) -> str:
        image = self._placeholders.in_chat if self._placeholders else ""
        arranged = layout.arrange(messages, tools, self._write_calls or plain_calls, image)
        try:
            return self._tokenizer.apply_template(
                arranged,
                tools=tools if tools and layout.tools is not Tools.DESCRIBED else None,
                chat_template=self._template,
                add_generation_prompt=self._options.add_generation_prompt,
                **variables or self._options.chat_template_kwargs,
            )
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"The chat template failed on these messages: {error}") from error

    def _knows_developer(self) -> bool:
        """Whether the template handles OpenAI's developer role. Many just print any role's name."""

        def rendered(role: str) -> str | None:
            chat = [{"role": name, "content": [TRACER.format(0)]} for name in (role, "user")]
            for parts in False, True:
                with contextlib.suppress(ValueError):  # Templates may reject an unknown role.
                    if len(TRACERS.findall(text := self._apply(chat, [], Layout(parts)))) > 1:
                        return text.lower().replace(role, "developer")
            return None

        return rendered("developer") not in (None, rendered("madeuprole"))

    def _check_stray_keys(self, messages: list[Message], layout: Layout, text: str) -> None:
        places = {key: index for index, each in enumerate(messages) for key in stray_keys(each)}
        for key, index in places.items():
            without = [{k: v for k, v in each.items() if k != key} for each in messages]
            try:
                is_read = self._apply(without, self._tools, layout) != text
            except ValueError:
                is_read = True
            if not is_read:
                raise ValueError(
                    f"messages[{index}] has {key!r:.100}, which the chat template does not read; "
                    'put text in "content", or leave it out'
                )


def tool_schemas(tools: Iterable[Any]) -> list[Mapping[str, Any]]:
    """The tools, with each Python function among them replaced by its JSON schema."""
    return [_tool(index, tool) for index, tool in enumerate(tools)]


def _tool(index: int, tool: Any) -> Mapping[str, Any]:
    if isinstance(tool, Mapping):
        return tool
    with TRANSFORMERS.held():
        from transformers.utils.chat_template_utils import get_json_schema

    try:
        return dict(get_json_schema(tool))
    except Exception as error:  # transformers raises its own exception types.
        raise ValueError(
            f"tools[{index}] must be a JSON schema, or a function with type hints and a docstring "
            f"({error})"
        ) from None


@functools.cache
def _warn_once(layout: Layout) -> None:
    if changes := [each.value for each in layout[1:] if each.value]:
        log.warning("To suit the chat template, %s", "; ".join(changes))


def _cut_at_open_end(text: str) -> str:
    """Cut where the last message ends. Not every supported transformers can do this itself."""
    kept, found, rest = text.rpartition(OPEN_END)
    if not found:
        raise ValueError(
            "continue_final_message needs a template that keeps the last message's text"
        )
    trims = not rest.startswith(" ")
    return kept.rstrip() if trims else kept

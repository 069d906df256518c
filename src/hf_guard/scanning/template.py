"""A model's chat template: what it makes of a conversation, and where the answers stand in that text."""

import re
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_guard.common.chats import ANSWERING_ROLES, Message, beside_the_text, text_of
from hf_guard.common.signals import tolerating
from hf_guard.findings.text import first_line
from hf_guard.scanning.shapes import unpacked

Span = tuple[int, int]

_WORDS = ("Quux1", "Quux2", "Quux3", "Quux4")
_CALL = {"id": "123456789", "type": "function", "function": {"name": "quux5", "arguments": {}}}


class Refused(Exception):
    """The template raised an error, which is this one's text."""


class ChatTemplate:
    """Learns the template's ways from one trial conversation, so that each row is rendered only once."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, note: Callable[[str], None]) -> None:
        self._tokenizer, self._note = tokenizer, note
        as_text = [
            {"role": role, "content": word} for role, word in zip(("user", "assistant") * 2, _WORDS, strict=True)
        ]
        as_parts = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in as_text]
        self._takes_text, self._takes_parts = (self._holds_the_words(trial) for trial in (as_text, as_parts))
        if not self._takes_text and not self._takes_parts:
            self.render(as_text, {})
            raise Refused("it leaves out the messages' text")
        trial = as_text if self._takes_text else as_parts
        with_call = self._tried([trial[0], {"role": "assistant", "content": "", "tool_calls": [_CALL]}])
        opening, closing = self._answer_marks(trial, with_call.partition("quux5")[2])
        self._answer = re.compile(f"{opening}(.*?(?:{closing}))", re.DOTALL)
        self._rest_of_answer = re.compile(f".*?(?:{closing})", re.DOTALL)

    def render(self, messages: list[Message], options: dict[str, Any]) -> str:
        messages = [self._fitted(each) for each in messages]
        try:
            return self._apply(messages, options)
        except Exception as error:
            with tolerating(Exception):
                text = self._apply([_with_parsed_arguments(each) for each in messages], options)
                self._note(
                    "The chat template needs the arguments of tool calls as objects: parse them before training."
                )
                return text
            raise Refused(first_line(error) or type(error).__name__) from error

    def render_together(self, chats: list[list[Message]]) -> list[str] | None:
        """Quicker than one by one. None if any of them fails, or holds more than roles and text."""
        if all(map(self._is_plain, chats)):
            with tolerating(Exception):
                return list(self._tokenizer.apply_chat_template(chats, tokenize=False))
        return None

    def lost_keys(self, messages: list[Message], options: dict[str, Any], text: str) -> list[str]:
        """What the answers hold beside their text, and can lose with no change to the rendered `text`."""
        lost = []
        for key in answer_keys(messages):
            without = [_without(key, each) if each["role"] in ANSWERING_ROLES else each for each in messages]
            lost += [key] if self._gives(text, without, options) else []
        if "tools" in options and self._gives(text, messages, {**options, "tools": None}):
            self._note("The chat template leaves out the list of tools.")
        return lost

    def lost_message(self, messages: list[Message], options: dict[str, Any], text: str) -> int | None:
        """A message that is not in `text` may only have been reworded, so it is changed to see whether that shows."""
        at, tried = 0, set()
        for place, message in enumerate(messages):
            if message["role"] in tried:
                continue
            if (found := text.find(said := text_of(message).strip(), at)) >= 0:
                at = found + len(said)
                continue
            tried.add(message["role"])
            changed = {**message, "content": f"{_WORDS[0]} {said} {_WORDS[1]}"}
            if self._gives(text, [*messages[:place], changed, *messages[place + 1 :]], options):
                return place
        return None

    def answers(self, text: str, last: Message) -> list[Span]:
        """Each answer with the token that ends it. `last` is the conversation's last message."""
        spans = [found.span(1) for found in self._answer.finditer(text) if found.end(1) > found.start(1)]
        if last["role"] == "assistant" and (said := text_of(last).strip()):
            start = text.find(said, spans[-1][1]) if spans else text.rfind(said)
            headless = start >= 0 and self._rest_of_answer.match(text, start + len(said))  # as after a tool's result
            if headless and (not spans or said not in text[slice(*spans[-1])]):
                spans.append((start, headless.end()))
        return spans

    def _gives(self, text: str, messages: list[Message], options: dict[str, Any]) -> bool:
        try:
            return self.render(messages, options) == text
        except Refused:
            return False

    def _apply(self, messages: list[Message], options: dict[str, Any]) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def _is_plain(self, messages: list[Message]) -> bool:
        return self._takes_text and all(len(each) == 2 and isinstance(each["content"], str) for each in messages)

    def _fitted(self, message: Message) -> Message:
        content = message["content"]
        if isinstance(content, str):
            return message if self._takes_text else {**message, "content": [{"type": "text", "text": content}]}
        if any("text" not in part for part in content):
            self._note("Images, sound and other parts that are no text were not read, and add to a row's length.")
        if self._takes_parts:
            return message
        self._note("The chat template takes no content parts, so their text was joined: do the same before training.")
        return {**message, "content": text_of(message)}

    def _tried(self, messages: list[Message], **options: Any) -> str:
        try:
            return self._apply(messages, options)
        except Exception:
            return ""

    def _holds_the_words(self, trial: list[Message]) -> bool:
        text = self._tried(trial)
        return all(word in text and f"{word}'" not in text and f'{word}"' not in text for word in _WORDS)

    def _answer_marks(self, trial: list[Message], after_call: str) -> tuple[str, str]:
        """Patterns for the heading before an answer, and for whatever may end one."""
        *_, before_first, after_first, before_last, after_last = re.split("|".join(_WORDS), self._tried(trial))
        alone, prompted = (
            self._tried(trial[:1], add_generation_prompt=wanted).partition(_WORDS[0])[2] for wanted in (False, True)
        )
        shared = commonprefix([before_first, before_last, prompted or before_last])
        opening = shared[len(commonprefix([shared, alone])) :].lstrip() or shared or before_first
        added = [token for token in self._tokenizer.get_added_vocab() if token.strip()]

        def tokens_in(gap: str) -> list[str]:
            return sorted((token for token in added if token in gap), key=lambda token: (gap.index(token), -len(token)))

        closings = {(tokens_in(gap) or [gap])[0] for gap in (after_first, after_last) if gap.strip()}
        if not closings & set(tokens_in(after_call)):
            closings.update(tokens_in(after_call)[-1:])
        return re.escape(opening), "|".join([*map(re.escape, closings), r"\Z"])


def answer_keys(messages: list[Message]) -> list[str]:
    """The keys under which the answers hold something other than text."""
    answers = (each for each in messages if each["role"] in ANSWERING_ROLES)
    return list({key: None for each in answers for key in beside_the_text(each)})


def _without(key: str, message: Message) -> Message:
    if key == "content" and isinstance(message[key], list):
        return {**message, key: [part for part in message[key] if "text" in part]}
    return {name: value for name, value in message.items() if name != key or name == "content"}


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI's files hold a call's arguments as JSON text."""
    calls = [unpacked(call) for call in message.get("tool_calls", ())]
    parsed = [
        {**call, "function": {**call["function"], "arguments": unpacked(call["function"]["arguments"])}}
        for call in calls
    ]
    return {**message, "tool_calls": parsed} if calls else message

"""A chat model's own template and tokenizer, arranged so that users' text stays text."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeAlias

import jinja2
import transformers
from tokenizers.decoders import DecodeStream

from omni_duplex.core.errors import ResponseFailed, SetupError
from omni_duplex.models.cascade.chat import without_surrogates
from omni_duplex.models.cascade.markup import CALL_START
from omni_duplex.models.cascade.prompt import Json, Prompt, map_strings

# Noncharacters, which Unicode sets aside for a program's own use.
_SEAM = "\ufdd0"  # the two sides are tokenized apart, so no control token can span it
_NEXT_TURN = "\ufdd1"
_MAX_CHARACTERS_PER_TOKEN = 16  # beyond this, a prompt is too long without tokenizing it

_Variables: TypeAlias = Mapping[str, object]  # a session's `chat_template_kwargs`
_NO_VARIABLES: _Variables = MappingProxyType({})


class ChatTemplate:
    def __init__(self, folder: Path, max_context: int) -> None:
        library: Any = transformers
        try:
            self._tokenizer = library.AutoTokenizer.from_pretrained(folder)
            source = self._tokenizer.get_chat_template()
        except (OSError, ValueError) as error:
            raise SetupError(
                f"--llm needs a chat model with a tokenizer and a chat template: {error}"
            ) from error
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._max_context = max_context
        controls = [token for token in self._tokenizer.get_added_vocab() if token[1:].strip()]
        self._control_start = re.compile(f"(?={'|'.join(map(re.escape, controls)) or '(?!)'}).")
        # Calls are read in the JSON form of Hermes and Qwen, not the XML form of Qwen's coders.
        self.calls_tools = CALL_START in source and "<function=" not in source
        self.stop_ids = {self._tokenizer.eos_token_id, *_configured_stop_ids(folder)}

    def encode(
        self, prompt: Prompt, reply_start: str = "", variables: _Variables = _NO_VARIABLES
    ) -> list[int]:
        """The ids up to where the model continues its reply."""
        rendered = self._render(prompt, variables)
        return self._tokenize(rendered + self._defuse(reply_start, keep=CALL_START))

    def encode_ahead(self, prompt: Prompt, variables: _Variables = _NO_VARIABLES) -> list[int]:
        """The ids up to the first word of a next user turn."""
        upcoming = Prompt([*prompt.messages, {"role": "user", "content": "."}], prompt.tools)
        rendered = self._render(upcoming, variables, mark_last=True)
        return self._tokenize(rendered.partition(_NEXT_TURN)[0])

    def encode_reply(self, text: str) -> list[int]:
        """The ids that a model writes for `text`, and its end token."""
        return [*self._tokenize(text), self._tokenizer.eos_token_id]

    def count(self, prompt: Prompt) -> int:
        at_least = len(json.dumps(vars(prompt), ensure_ascii=False)) // _MAX_CHARACTERS_PER_TOKEN
        return at_least if at_least > self._max_context else len(self.encode(prompt))

    def detokenizer(self) -> Callable[[int], str]:
        """One reply's ids to text. A character that spans tokens waits for its last byte."""
        stream = DecodeStream(skip_special_tokens=True)
        return lambda token_id: stream.step(self._backend, token_id) or ""

    def _render(self, prompt: Prompt, variables: _Variables, mark_last: bool = False) -> str:
        messages = map_strings(list(map(_with_parsed_arguments, prompt.messages)), self._defuse)
        if mark_last:
            messages[-1]["content"] = _NEXT_TURN
        try:
            rendered = self._tokenizer.apply_chat_template(
                messages,
                tools=map_strings(prompt.tools, self._defuse) or None,
                tokenize=False,
                add_generation_prompt=True,
                **map_strings({"enable_thinking": False, **variables}, self._defuse),
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ResponseFailed(f"The chat template refused the conversation: {error}") from error
        return str(rendered)

    def _defuse(self, text: str, keep: str = "") -> str:
        if keep and text.startswith(keep):
            return keep + self._defuse(text.removeprefix(keep))
        text = re.sub(f"[{_SEAM}{_NEXT_TURN}]", "\ufffd", without_surrogates(text))
        return self._control_start.sub(rf"\g<0>{_SEAM}", text)

    def _tokenize(self, text: str) -> list[int]:
        parts = (self._backend.encode(part, add_special_tokens=False) for part in text.split(_SEAM))
        return [id_ for part in parts for id_ in part.ids]


def _configured_stop_ids(folder: Path) -> list[int]:
    path = folder / "generation_config.json"
    ids = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
    return [ids] if isinstance(ids, int) else ids or []


def _with_parsed_arguments(message: Json) -> Json:
    """Templates take a call's arguments as data, where OpenAI's API has them as text."""
    if "tool_calls" not in message:
        return message
    (call,) = message["tool_calls"]
    function = dict(call["function"])
    with suppress(ValueError):
        function["arguments"] = json.loads(function["arguments"])
    return {**message, "tool_calls": [{**call, "function": function}]}

"""Language models."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _native
from ._errors import Invalid
from ._options import CompileOptions, check_count

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int]


@dataclass
class Sampling:
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | Sequence[str] = ()
    json_schema: str | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name in "max_tokens", "top_k", "seed":
            check_count(name, getattr(self, name))
        self.stop = [self.stop] if isinstance(self.stop, str) else list(self.stop)
        if isinstance(self.json_schema, Mapping):
            self.json_schema = json.dumps(self.json_schema)


class Token(NamedTuple):
    """A generated token, and the text that it completes."""

    id: int
    text: str


class Tokens:
    """An iterator that generates a `Token` at each step."""

    def __init__(self, native: _native.Tokens) -> None:
        self._native = native

    def __iter__(self) -> "Tokens":
        return self

    def __next__(self) -> Token:
        token = self._native.next()
        if token is None:
            raise StopIteration
        return Token(*token)

    @property
    def end(self) -> str | None:
        """Why it ended: `stop_token`, `max_tokens`, `context_full`, `stop_text` or
        `json_complete`."""
        end = self._native.end()
        return end and re.sub(r"\B([A-Z])", r"_\1", end).lower()


class LanguageModel:
    """A checkpoint's folder, a GGUF file, or a Hugging Face name, which is downloaded.

    Threads may generate at once; each generation has a cache of its own.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        context: int | None = None,
        threads: int | None = None,
        backend: str = "cranelift",
    ) -> None:
        check_count("context", context, 1)
        options = CompileOptions(threads, backend)
        self._native = _native.LanguageModel(os.fspath(model), context, options)

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its answer."""
        return self._native.context()

    def encode(self, text: str) -> list[int]:
        return self._native.encode(text)

    def encode_chat(self, messages: Messages, **variables: Any) -> list[int]:
        """Applies the chat template, which also sees `variables`, such as `tools`."""
        for message in messages:
            if not isinstance(message, Mapping) or "role" not in message:
                raise Invalid(f'a message is a dict with a "role", not {message!r}')
        return self._native.encode_chat(list(map(_fields, messages)), _fields(variables))

    def decode(self, tokens: Iterable[int]) -> str:
        return self._native.decode(_ids(tokens))

    def stream(self, prompt: Prompt, **sampling: Any) -> Tokens:
        """Continues text or tokens, or answers a list of messages.

        `sampling` takes `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `seed`,
        `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `stop` and `json_schema`.
        """
        given: Any = prompt
        if isinstance(given, str):
            given = self.encode(given)
        elif len(given) and isinstance(given[0], Mapping):
            given = self.encode_chat(given)
        return Tokens(self._native.generate(_ids(given), Sampling(**sampling)))

    def generate(self, prompt: Prompt, **sampling: Any) -> str:
        """All the text of `stream`."""
        return "".join(token.text for token in self.stream(prompt, **sampling))


def _fields(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(name, json.dumps(value)) for name, value in values.items()]


def _ids(tokens: Iterable[int]) -> list[int]:
    ids = list(tokens)
    for token in ids:
        if not (hasattr(token, "__index__") and 0 <= token < 2**32):
            raise Invalid(f"{token!r} is not a token")
    return ids

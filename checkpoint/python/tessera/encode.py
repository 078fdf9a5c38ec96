"""Turns examples into tokens and a loss mask, with a model's own tokenizer and chat template."""

import json
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

from tessera.examples import Chat, Completion, Example, Message, Tokens
from tessera.records import PIECE_CHARS, BadInput

STAND_IN = "\ue000answer\ue001"  # for a message's content, in private-use characters
OVERLAP_CHARS = 2048


def shared(a: str, b: str) -> int:
    return len(commonprefix([a, b]))


class Encoder:
    def __init__(self, model: str, template: str | None = None) -> None:
        from transformers import AutoTokenizer

        self.model = model
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(model)
        except Exception as error:  # of many kinds, from several libraries
            raise BadInput(f"--model {model}: cannot load its tokenizer: {error}") from None
        if template:
            self.tokenizer.chat_template = template
        self.size: int = max(self.tokenizer.get_vocab().values(), default=0) + 1
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        ids, added = probe["input_ids"], probe["special_tokens_mask"]
        if not self.tokenizer.is_fast or 0 not in added or self.size < 16:
            raise BadInput(f"--model {model} has no usable tokenizer.json")
        self.opening: list[int] = ids[: added.index(0)]
        eos = self.tokenizer.eos_token_id
        self.ending: list[int] = [] if eos is None else [eos]

    def fingerprint(self) -> int:
        """The sum over the vocabulary of each token's CRC-32, begun from its id. The trainer works
        it out from the model's tokenizer.json."""
        from transformers.utils import cached_file

        try:
            text = Path(cached_file(self.model, "tokenizer.json")).read_bytes()
        except (OSError, TypeError):
            text = self.tokenizer.backend_tokenizer.to_str()
        stored = json.loads(text)
        vocab = stored["model"]["vocab"]
        if isinstance(vocab, dict):
            pairs = list(vocab.items())
        else:
            pairs = [(entry[0], i) for i, entry in enumerate(vocab)]
        added = stored.get("added_tokens") or []
        pairs += [(token["content"], token["id"]) for token in added if token["id"] >= len(vocab)]
        return sum(zlib.crc32(token.encode(), i) for token, i in pairs)

    def encode(self, example: Example) -> Iterator[Tokens]:
        """One document, in one piece unless it is long text. An empty one has no pieces."""
        if isinstance(example, Tokens):
            if outside := [i for i in example.ids if not 0 <= i < self.size]:
                raise BadInput(f"the id {outside[0]} is outside the vocabulary of {self.size}")
            if example.ids:
                yield example
        elif isinstance(example, Chat):
            yield self.chat(example)
        elif not isinstance(example, Completion):
            yield from self.text(example)
        elif example.prompt:
            whole = example.prompt + example.text
            yield self.close(self.open(self.masked(whole, [(len(example.prompt), len(whole))])))
        else:
            text = example.text
            yield from self.text(text[i : i + 4096] for i in range(0, len(text), 4096))

    def split(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return encoded["input_ids"], encoded["offset_mapping"]

    def masked(self, text: str, spans: Sequence[tuple[int, int]]) -> Tokens:
        """A token counts if any of its characters is in a span."""
        ids, offsets = self.split(text)
        marks = bytearray(len(text) + 1)
        for start, end in spans:
            marks[start:end] = b"\1" * (end - start)
        return Tokens(ids, [1 in marks[start : max(end, start + 1)] for start, end in offsets])

    def open(self, tokens: Tokens) -> Tokens:
        if tokens.ids[: len(self.opening)] == self.opening:
            return tokens
        return Tokens(self.opening + tokens.ids, [False] * len(self.opening) + tokens.mask)

    def close(self, tokens: Tokens) -> Tokens:
        if tokens.ids[-1:] == self.ending:
            return Tokens(tokens.ids, tokens.mask[:-1] + [True])
        return Tokens(tokens.ids + self.ending, tokens.mask + [True] * len(self.ending))

    def text(self, pieces: Iterator[str]) -> Iterator[Tokens]:
        """Text goes through the tokenizer in windows that overlap, and the tokens near a window's
        edges are taken from its neighbour, so that they are those of the whole text."""
        window, done = "", 0  # the tokens that start before `done` have been given

        def take(ids: list[int], offsets: list[tuple[int, int]], end: int) -> Tokens:
            taken = [i for i, (start, _) in zip(ids, offsets, strict=True) if done <= start < end]
            tokens = Tokens(taken, [True] * len(taken))
            return tokens if done else self.open(tokens)

        for piece in pieces:
            window += piece
            if len(window) < done + PIECE_CHARS:
                continue
            ids, offsets = self.split(window)
            end = len(window) - OVERLAP_CHARS
            yield take(ids, offsets, end)
            keep = max((start for start, _ in offsets if start < end - OVERLAP_CHARS), default=0)
            window, done = window[keep:], end - keep
        if done or window.strip():
            yield self.close(take(*self.split(window), len(window) + 1))

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False
            )
            text.encode()
        except Exception as error:  # a template is a program, and may raise anything
            raise BadInput(f"the chat template refuses it: {error}") from None
        return text

    @cached_property
    def end_of_turn(self) -> str:
        """What the template puts after an answer, up to the first special token."""
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": STAND_IN}]
        tail = self.render(probe).partition(STAND_IN)[2]
        for token, (_, end) in zip(*self.split(tail), strict=True):
            if token in self.tokenizer.added_tokens_decoder and tail[:end].strip():
                return tail[:end]
        return tail.rstrip()

    def span(self, chat: Chat, index: int, whole: str) -> tuple[int, int]:
        """Where a message is in `whole`: what changes when it is replaced. Rendering ever longer
        beginnings would not do, since many templates treat the last message differently."""
        earlier, later = chat.messages[:index], chat.messages[index + 1 :]
        stand_in = {"role": "assistant", "content": STAND_IN}
        before, found, after = self.render([*earlier, stand_in, *later], chat.tools).partition(
            STAND_IN
        )
        if not found:
            raise BadInput(f"the chat template leaves out message {index}")
        start = shared(before, whole)
        end = len(whole) - shared(after[::-1], whole[start:][::-1])
        # The model also has to write whatever stands between its prompt and the content.
        prompt = self.render(earlier, chat.tools, prompt=True) if earlier else before
        if whole.startswith(prompt):
            start = min(start, len(prompt))
        return start, end + shared(self.end_of_turn, whole[end:])

    def chat(self, chat: Chat) -> Tokens:
        if not self.tokenizer.chat_template:
            raise BadInput(f"{self.model} has no chat template; pass --chat-template FILE")
        whole = self.render(chat.messages, chat.tools)
        tokens = self.masked(whole, [self.span(chat, index, whole) for index in chat.learnt])
        unended = not self.end_of_turn and chat.learnt[-1] == len(chat.messages) - 1
        return self.close(tokens) if unended else tokens

"""Tells what a record is by its fields, and checks them."""

import ast
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tessera.records import BadInput

IGNORED_LABEL = -100
# Public sets often carry a rendered `text` or a `prompt` too, so the richer form comes first.
FORMS = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
)
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}

Message = dict[str, Any]


@dataclass
class Tokens:
    ids: list[int]
    mask: list[bool]  # which of them are to be predicted


@dataclass
class Completion:
    prompt: str
    text: str


@dataclass
class Chat:
    messages: list[Message]
    learnt: list[int]  # indices of messages
    tools: list[Any] | None = None


Example = Tokens | Completion | Chat | Iterator[str]


def as_text(value: Any, name: str) -> str:
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise BadInput(f"{name} is {'missing' if value is None else f'not text: {value!r:.60}'}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadInput(f"{name} has half a surrogate pair, {value[error.start]!r}") from None
    return value


def as_list(value: Any, name: str) -> list[Any]:
    """A table's cell holds a list as JSON, or as Python prints it."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(value) if isinstance(value, str) else value
        except (ValueError, SyntaxError, TypeError):
            continue
    if not isinstance(value, list):
        raise BadInput(f"{name} is not a list: {value!r:.60}")
    return value


def as_message(item: Any, name: str) -> Message:
    if not isinstance(item, dict):
        raise BadInput(f"{name} is not an object with a role and content: {item!r:.60}")
    message = {key: value for key, value in item.items() if value is not None}
    role = message.pop("role", message.pop("from", None))
    if str(role).strip().lower() not in ROLES:
        raise BadInput(f"{name} has the role {role!r}, not system, user, assistant or tool")
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(as_text(part, f"the text of a part of {name}") for part in parts)
    content = as_text(content, f"the content of {name}")
    return {**message, "role": ROLES[role.strip().lower()], "content": content}


def as_messages(value: Any, name: str) -> list[Message]:
    return [as_message(item, f"{name}[{i}]") for i, item in enumerate(as_list(value, name))]


def as_chat(fields: dict[str, Any], prompt: list[Message], rest: list[Message]) -> Chat:
    messages = prompt + rest
    if fields.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, turn("system", fields["system"], "system"))
    learnt = [
        i
        for i in range(len(messages) - len(rest), len(messages))
        if messages[i]["role"] == "assistant" and messages[i].get("weight") != 0
    ]
    if not learnt:
        raise BadInput("it has no message of the assistant to learn")
    tools = as_list(fields["tools"], "tools") if fields.get("tools") else None
    return Chat(messages, learnt, tools)


def turn(role: str, value: Any, name: str) -> Message:
    return {"role": role, "content": as_text(value, name)}


def from_alpaca(fields: dict[str, Any]) -> Chat:
    messages = []
    for pair in as_list(fields.get("history") or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadInput("history is not a list of pairs")
        messages += [turn("user", pair[0], "history"), turn("assistant", pair[1], "history")]
    parts = (as_text(fields.get(name, ""), name) for name in ("instruction", "input", "context"))
    messages.append(turn("user", "\n\n".join(filter(None, parts)), "instruction"))
    return as_chat(fields, [], [*messages, turn("assistant", fields["output"], "output")])


def from_ids(fields: dict[str, Any]) -> Tokens:
    def column(name: str, default: list[int]) -> list[int]:
        values = as_list(fields.get(name, default), name)
        for i, value in enumerate(values):
            if not (isinstance(value, int) or isinstance(value, float) and value.is_integer()):
                raise BadInput(f"{name}[{i}] is {value!r:.60}, not a whole number")
        if default and len(values) != len(default):
            raise BadInput(f"it has {len(default)} input_ids, but {len(values)} in {name}")
        return list(map(int, values))

    ids = column("input_ids", [])
    ones = [1] * len(ids)
    labels, present = column("labels", ids), column("attention_mask", ones)
    masks = [column(name, ones) for name in ("completion_mask", "assistant_masks", "loss_mask")]
    kept = [i for i in range(len(ids)) if present[i]]
    for i in kept:
        if labels[i] not in (ids[i], IGNORED_LABEL):
            raise BadInput(
                f"labels[{i}] is {labels[i]}, neither input_ids[{i}] nor {IGNORED_LABEL}; "
                "labels must not be shifted"
            )
    mask = [labels[i] != IGNORED_LABEL and all(m[i] for m in masks) for i in kept]
    return Tokens([ids[i] for i in kept], mask)


class Fields:
    """Reads records whose fields have the usual names, or those in `renames`."""

    def __init__(self, renames: Mapping[str, str], chat: bool) -> None:
        self.renames = {old.strip().lower(): new for old, new in renames.items()}
        self.chat = chat

    def name(self, key: str) -> str:
        key = key.strip().lower()
        return self.renames.get(key, key)

    def form(self, keys: Iterable[str]) -> str | None:
        names = set(map(self.name, keys))
        return next((form[0] for form in FORMS if names.issuperset(form)), None)

    def knows(self, keys: Iterable[str]) -> bool:
        return self.form(keys) is not None

    def example(self, record: Any) -> Example:
        if isinstance(record, Iterator):
            return record
        if isinstance(record, BadInput):
            raise record
        if not isinstance(record, dict):
            raise BadInput(f"a record must be an object with fields, not {record!r:.60}")
        fields = {self.name(key): value for key, value in record.items() if value is not None}
        form = self.form(key for key, value in record.items() if value is not None)
        if form == "input_ids":
            return from_ids(fields)
        if form in ("messages", "conversations"):
            return as_chat(fields, [], as_messages(fields[form], form))
        if form == "instruction":
            return from_alpaca(fields)
        if form == "text":
            return Completion("", as_text(fields["text"], "text"))
        if form == "prompt":
            return self.from_pair(fields)
        found = [key if value is not None else f"{key} (null)" for key, value in record.items()]
        raise BadInput(
            f"it has {', '.join(found) or 'no fields'}, but needs one of: "
            f"{'; '.join(' and '.join(form) for form in FORMS)} (--rename OLD=NEW renames a field)"
        )

    def from_pair(self, fields: dict[str, Any]) -> Example:
        pair = {"prompt": "user", "completion": "assistant"}
        if not self.chat and not any(isinstance(fields[name], list) for name in pair):
            return Completion(*(as_text(fields[name], name) for name in pair))
        prompt, completion = (
            as_messages(fields[name], name)
            if isinstance(fields[name], list)
            else [turn(role, fields[name], name)]
            for name, role in pair.items()
        )
        return as_chat(fields, prompt, completion)

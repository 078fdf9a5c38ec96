"""Writes the HDF5 file that the trainer reads: `tokens`, `loss_mask` and `document_starts`."""

import os
from pathlib import Path

import h5py

from tessera.examples import Tokens

CHUNK = 1 << 13  # small, since a shuffled run reads a few tokens here and there
BUFFER_TOKENS = 1 << 18


class Writer:
    """The file appears under its name only once it is published."""

    def __init__(self, path: Path, vocabulary: int, attributes: dict[str, str | int]) -> None:
        self.path = path
        self.draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
        self.documents = self.tokens = self.learnt = self.longest = self.start = 0
        self.file = h5py.File(self.draft, "w", locking=False)
        self.file.attrs.update(attributes)
        types = {"tokens": "u2" if vocabulary <= 1 << 16 else "u4"}
        types |= {"loss_mask": "u1", "document_starts": "i8"}
        self.pending: dict[str, list[int]] = {name: [] for name in types}
        for name, dtype in types.items():
            self.file.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(CHUNK,))

    def add(self, piece: Tokens, starts_document: bool) -> None:
        if starts_document:
            piece.mask[0] = False  # nothing comes before it to predict it from
            self.pending["document_starts"].append(self.tokens)
            self.documents += 1
            self.start = self.tokens
        self.pending["tokens"] += piece.ids
        self.pending["loss_mask"] += piece.mask
        self.tokens += len(piece.ids)
        self.learnt += sum(piece.mask)
        self.longest = max(self.longest, self.tokens - self.start)
        if len(self.pending["tokens"]) >= BUFFER_TOKENS:
            self.flush()

    def flush(self) -> None:
        for name, values in self.pending.items():
            if values:
                stored = self.file[name]
                stored.resize((len(stored) + len(values),))
                stored[-len(values) :] = values
                values.clear()

    def publish(self) -> None:
        self.flush()
        self.file.close()
        with self.draft.open("rb") as file:
            os.fsync(file.fileno())
        self.draft.replace(self.path)

    def discard(self) -> None:
        self.draft.unlink(missing_ok=True)
        self.file.close()

    def summary(self) -> str:
        return (
            f"{self.path}: {self.documents} documents, {self.tokens} tokens, {self.learnt} learnt "
            f"({self.learnt / self.tokens:.0%}); a document has {self.tokens / self.documents:.0f} "
            f"on average and {self.longest} at most"
        )

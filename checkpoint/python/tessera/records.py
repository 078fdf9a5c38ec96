"""Reads the records of a file one at a time, each with its place in the file.

pyarrow reads parquet and Arrow, and unpacks archives. JSON and CSV go through the standard library,
because pyarrow's readers know no line numbers and stream no JSON array.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

PIECE_CHARS = 1 << 16
MAX_RECORD_CHARS = 1 << 26
ARCHIVES = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".arrow": "arrow",
}
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the latter stand for bytes that did not decode
SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte order marks

Records = Iterator[tuple[str, Any]]


class BadInput(Exception):
    """Something that the user has to put right."""


class Text:
    """A stream as pieces of text with LF line ends. No piece goes past the end of a line."""

    def __init__(self, path: Path, stream: io.BufferedReader, encoding: str | None) -> None:
        self.path = path
        self.line = 1  # that the next piece is in
        self.encoding = encoding or json.detect_encoding(stream.peek(4)[:4])
        self.file = io.TextIOWrapper(stream, self.encoding, errors="surrogateescape")

    def piece(self, limit: int = PIECE_CHARS) -> str:
        piece = self.file.readline(limit)
        if NOT_TEXT.search(piece):
            raise BadInput(
                f"{self.path}:{self.line}: this has a NUL or is not {self.encoding} text; for "
                "another encoding, name it, as in --encoding cp1252"
            )
        self.line += piece.endswith("\n")
        return piece


class JsonValues:
    """The top-level values of JSON or JSON Lines, with the items of an array in its place."""

    def __init__(self, text: Text) -> None:
        self.text = text
        self.rest = ""
        self.line = 1  # where `rest` starts

    def drop(self, count: int) -> None:
        self.line += self.rest.count("\n", 0, count)
        self.rest = self.rest[count:]

    def read_more(self) -> bool:
        """Doubles `rest`, so that a long record is parsed only a few times."""
        pieces, size = [self.rest], 0
        while size <= len(self.rest) and (piece := self.text.piece(4096)):
            pieces.append(piece)
            size += len(piece)
        self.rest = "".join(pieces)
        return size > 0

    def peek(self) -> str:
        while True:
            space = SPACE.match(self.rest)
            self.drop(space.end() if space else 0)
            if self.rest or not self.read_more():
                return self.rest[:1]

    def value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.rest)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so only a fault in the last line may heal.
                may_heal = "\n" not in self.rest[error.pos :] and len(self.rest) < MAX_RECORD_CHARS
                if may_heal and self.read_more():
                    continue
                seen = f", in line {self.line + error.lineno - 1}" if error.lineno > 1 else ""
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                near = self.rest[max(0, error.pos - 20) : error.pos + 20]
                raise self.bad(f"{cause} near {near!r}{seen}") from None
            except RecursionError:
                raise self.bad("it is nested too deeply") from None
            self.drop(end)
            return value

    def bad(self, cause: str) -> BadInput:
        return BadInput(f"{self.text.path}:{self.line}: not valid JSON: {cause}")

    def __iter__(self) -> Records:
        in_array = False
        while first := self.peek():
            if first == ("]" if in_array else "["):
                in_array = not in_array
                self.drop(1)
            elif first == ",":
                self.drop(1)
            else:
                yield f"{self.text.path}:{self.line}", self.value()
        if in_array:
            raise self.bad("the file ends inside its array")


def read_csv(text: Text, knows: Callable[[list[str]], bool]) -> Records:
    """The header is the first line that names known fields, and that decides the delimiter."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = iter(lambda: text.piece(MAX_RECORD_CHARS), "")
    first = ""
    for line in itertools.islice(lines, 20):
        first = first or line.strip()
        headers = {mark: next(csv.reader([line], delimiter=mark), []) for mark in ",\t;|"}
        if marks := [mark for mark, names in headers.items() if knows(names)]:
            break
    else:
        raise BadInput(f"{text.path}:1: no header with known fields (see --help): {first[:200]!r}")
    header = headers[marks[0]]
    if len(header) == 1 and ".tsv" in text.path.name.lower():
        marks = ["\t"]
    # A completion may well start with a space, so only the header can tell that it is padding.
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    rows = csv.reader(lines, delimiter=marks[0], strict=True, skipinitialspace=spaced)
    while True:
        where = f"{text.path}:{text.line}"
        try:
            row = next(rows, None)
        except csv.Error as error:
            raise BadInput(f"{where}: not valid CSV: {error}") from None
        if row is None:
            return
        if row == header or not "".join(row).strip():
            continue
        if len(row) < len(header) and header[len(row)] or any(row[len(header) :]):
            yield where, BadInput(f"it has {len(row)} fields, but the header has {len(header)}")
        else:
            yield where, dict(zip(header, row, strict=False))


def read_table(path: Path, stream: io.BufferedReader, kind: str) -> Records:
    import pyarrow
    import pyarrow.parquet

    if kind == "parquet":
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(64, use_threads=False)
    elif stream.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(stream)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(stream)
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        yield f"{path}: row {number}", row


def read_text(text: Text) -> Iterator[str]:
    try:
        yield from iter(text.piece, "")
    except (OSError, UnicodeError) as error:
        raise BadInput(f"{text.path}: {error}") from None


def read(
    path: Path,
    stream: io.BufferedReader,
    kind: str | None,
    encoding: str | None,
    knows: Callable[[list[str]], bool],
) -> Records:
    """A record is a dict, or a BadInput that says why not. A text file is one record, which is an
    iterator of its pieces. `knows` tells whether a list of names can be a table's header."""
    name = Path(path.name.lower())
    try:
        if name.suffix in ARCHIVES:
            import pyarrow

            stream = io.BufferedReader(pyarrow.CompressedInputStream(stream, ARCHIVES[name.suffix]))
            name = name.with_suffix("")
        if not kind and name.suffix not in FORMATS and re.match(rb'\W*{\s*"', stream.peek(64)):
            raise BadInput(f"{path}: this looks like JSON; pass --format json or --format text")
        kind = kind or FORMATS.get(name.suffix, "text")
        if kind in ("parquet", "arrow"):
            yield from read_table(path, stream, kind)
            return
        text = Text(path, stream, encoding)
        with text.file:
            if kind == "text":
                yield str(path), read_text(text)
            else:
                yield from JsonValues(text) if kind == "json" else read_csv(text, knows)
    except (OSError, ValueError, LookupError) as error:
        raise BadInput(f"{path}: {error}") from None

"""Tokenizes text and conversations into a dataset for tessera-llama.

A text file is one document. So is each record of JSONL, JSON, CSV, TSV, parquet or Arrow, which may
be compressed (.gz, .bz2, .zst, .lz4). The first of these that a record has says what it is:

  input_ids            with labels (-100 is not learnt) and attention_mask, if it has them
  messages             a conversation of role and content; the assistant's turns are learnt
  conversations        ShareGPT's, of from and value
  prompt, completion   texts that are joined, or lists of messages; the completion is learnt
  instruction, output  Alpaca's, with input, system and history; made into a conversation
  text                 all of it is learnt
"""

import argparse
import hashlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tessera import records
from tessera.encode import Encoder
from tessera.examples import Fields, Tokens
from tessera.records import BadInput

SHOWN_TOKENS = 400


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tessera-prepare", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE")
    add("--model", required=True, metavar="DIR", help="a Hugging Face folder, or a name on the hub")
    add("--out", required=True, type=Path, metavar="FILE.h5")
    add("--val-out", type=Path, metavar="FILE.h5", help="hold out some documents, into this file")
    add("--val-fraction", type=float, metavar="X", help="about this share of them (default 0.05)")
    add("--seed", type=int, default=0, metavar="N", help="of that choice")
    add("--chat", action="store_true", help="prompt and completion are user and assistant")
    add("--chat-template", type=Path, metavar="FILE", help="Jinja, in place of the model's")
    add("--rename", action="append", default=[], metavar="OLD=NEW", help="a field; may repeat")
    add("--format", choices=["text", *sorted(set(records.FORMATS.values()))], help="if not by name")
    add("--encoding", metavar="NAME", help="of files that are not Unicode, such as cp1252")
    add("--skip-bad", action="store_true", help="warn of a record that is unfit, and go on")
    args = parser.parse_intermixed_args(argv)
    if not all("=" in pair for pair in args.rename):
        parser.error("--rename takes OLD=NEW")
    if args.val_fraction is not None and not (args.val_out and 0 < args.val_fraction < 1):
        parser.error("--val-fraction needs --val-out, and is between 0 and 1")
    args.outputs = [path for path in (args.out, args.val_out) if path]
    for path in args.outputs:
        if [other.resolve() for other in args.files + args.outputs].count(path.resolve()) > 1:
            parser.error(f"{path} is named twice")
        if path.suffix.lower() in (".txt", *records.FORMATS) or path.is_dir():
            parser.error(f"{path} is to be an HDF5 file; end its name with .h5")
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return args


def read_all(args: argparse.Namespace, fields: Fields) -> Iterator[tuple[str, Any]]:
    from tqdm import tqdm

    total, done = sum(path.stat().st_size for path in args.files), 0
    pause = 0.2 if sys.stderr.isatty() else 10
    with tqdm(total=total, unit="B", unit_scale=True, mininterval=pause, miniters=1) as bar:

        def advance() -> None:
            if not stream.closed and stream.seekable():
                bar.update(max(0, done + stream.tell() - bar.n))

        def watched(pieces: Iterator[str]) -> Iterator[str]:
            for count, piece in enumerate(pieces):
                if count % 64 == 0:
                    advance()
                yield piece

        for path in args.files:
            with path.open("rb") as stream:
                found = records.read(path, stream, args.format, args.encoding, fields.knows)
                for where, record in found:
                    yield where, watched(record) if isinstance(record, Iterator) else record
                    advance()
            done += path.stat().st_size
        bar.update(total - bar.n)


def is_held_out(args: argparse.Namespace, start: Tokens) -> bool:
    """By the document's tokens, so that its copies are never on both sides."""
    if not args.val_out:
        return False
    digest = hashlib.sha256(f"{args.seed} {start.ids}".encode()).digest()
    return bool(int.from_bytes(digest[:8], "little") < (args.val_fraction or 0.05) * 2**64)


def marked(encoder: Encoder, tokens: Tokens) -> str:
    pairs = zip(tokens.ids[:SHOWN_TOKENS], tokens.mask, strict=False)
    text = ""
    for learnt, run in itertools.groupby(pairs, lambda pair: pair[1]):
        part = encoder.tokenizer.decode([i for i, _ in run], clean_up_tokenization_spaces=False)
        text += f"[[{part}]]" if learnt else part
    return text + " ..." * (len(tokens.ids) > SHOWN_TOKENS)


def prepare(args: argparse.Namespace, cleanup: ExitStack) -> None:
    from tessera.dataset import Writer

    for path in args.files:
        if path.is_dir() or not path.exists():
            raise BadInput(f"{path} is not a file")
    fields = Fields(dict(pair.split("=", 1) for pair in args.rename), args.chat)
    encoder = Encoder(args.model, args.chat_template and args.chat_template.read_text("utf-8-sig"))
    origin = {"tokenizer": args.model, "tokenizer_fingerprint": encoder.fingerprint()}
    writers = []
    for path in args.outputs:
        writers.append(Writer(path, encoder.size, origin))
        cleanup.callback(writers[-1].discard)

    shown, empty, bad = "", 0, 0
    for where, record in read_all(args, fields):
        try:
            pieces = encoder.encode(fields.example(record))
            first = next(pieces, None)
        except BadInput as error:
            message = str(error) if str(error).startswith(where) else f"{where}: {error}"
            if not args.skip_bad:
                raise BadInput(message) from None
            print(f"tessera-prepare: skipped {message}", file=sys.stderr)
            bad += 1
            continue
        if first is None:
            empty += 1
            continue
        writer = writers[is_held_out(args, first)]
        writer.add(first, starts_document=True)
        for piece in pieces:
            writer.add(piece, starts_document=False)
        shown = shown or f"{where}, with the learnt part in [[ ]]:\n{marked(encoder, first)}"

    total = sum(writer.documents for writer in writers)
    for writer in writers:
        if not writer.learnt:
            hint = "; change --val-fraction (a text file is one document)" * bool(args.val_out)
            raise BadInput(f"of {total} documents, {writer.path} would have none to learn{hint}")
    for writer in writers:
        writer.publish()
        print(writer.summary())
    if empty or bad:
        print(f"left out {empty} empty and {bad} bad records")
    encoding = sys.stdout.encoding or "utf-8"
    print("\n" + shown.encode(encoding, "backslashreplace").decode(encoding))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is missing
    try:
        with ExitStack() as cleanup:
            prepare(args, cleanup)
    except (BadInput, OSError, UnicodeError, ModuleNotFoundError) as error:
        sys.exit(f"tessera-prepare: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

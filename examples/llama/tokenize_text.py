"""Turn text files into the raw uint32 token ids that tessera-llama trains on.

    python tokenize_text.py --model DIR --out tokens.bin book.txt more.txt

DIR is a Hugging Face folder with a tokenizer, or a model's name on the hub. Each file is one
document, with the model's end-of-text token after it. Needs `transformers`.
For conversations, loss masks and document masks, use tessera-prepare.
"""

import argparse
import codecs
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

# The marks of UTF-32 come first because one of them starts with a mark of UTF-16.
MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path) -> str:
    """The file's text with LF line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    with path.open("rb") as file:
        head = file.read(4)
    encoding = next((name for name, marks in MARKS.items() if head.startswith(marks)), "utf-8-sig")
    try:
        text = path.read_text(encoding)
    except UnicodeDecodeError:
        print(f"{path} is not {encoding}; reading it as Windows-1252", file=sys.stderr)
        text = path.read_text("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError(f"{path} is not text")
    return text


def tokenize(tokenizer: Any, texts: Sequence[Path], out: Path) -> int:
    """Write the ids to `out`, which appears only when it is complete, and return their number."""
    unfinished = out.with_name(f"{out.name}.{os.getpid()}.tmp")
    count = 0
    try:
        with unfinished.open("wb") as file:
            for path in texts:
                ids = tokenizer(read_text(path), verbose=False)["input_ids"]
                if tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
                    ids.append(tokenizer.eos_token_id)
                np.asarray(ids, "<u4").tofile(file)
                count += len(ids)
        unfinished.replace(out)
    finally:
        unfinished.unlink(missing_ok=True)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("texts", nargs="+", type=Path)
    args = parser.parse_args()
    if args.out.suffix.lower() in (".txt", ".npy"):
        parser.error("tessera-llama would not take --out for raw ids; end its name with .bin")
    try:
        count = tokenize(AutoTokenizer.from_pretrained(args.model), args.texts, args.out)
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")
    print(f"{args.out}: {count} tokens")


if __name__ == "__main__":
    main()

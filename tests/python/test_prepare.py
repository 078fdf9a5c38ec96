"""tessera-prepare, on every kind of record, file and chat template."""

import contextlib
import csv
import gzip
import io
import json
import random
import tempfile
import tracemalloc
import unittest
from pathlib import Path
from typing import Any

import h5py
import pyarrow
import pyarrow.parquet
import tiny_tokenizer
from tessera import prepare
from tessera.encode import Encoder
from tessera.examples import Tokens

SCRATCH = tempfile.TemporaryDirectory()
HERE = Path(SCRATCH.name)
tiny_tokenizer.save(HERE / "model")
ENCODER = Encoder(str(HERE / "model"))


def chat(*turns: str) -> list[dict[str, Any]]:
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]


def write(name: str, content: str | bytes | list[Any]) -> Path:
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    (HERE / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return HERE / name


def stored(name: str = "out.h5") -> list[Tokens]:
    with h5py.File(HERE / name) as file:
        ids, mask = file["tokens"][:].tolist(), file["loss_mask"][:].tolist()
        starts = [*file["document_starts"][:], len(ids)]
    return [Tokens(ids[a:b], mask[a:b]) for a, b in zip(starts, starts[1:], strict=False)]


def run(*words: str | Path) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        prepare.main([f"--model={HERE}/model", f"--out={HERE}/out.h5", *map(str, words)])
    return out.getvalue()


def documents(*words: str | Path) -> list[str]:
    run(*words)
    return [prepare.marked(ENCODER, tokens) for tokens in stored()]


class Records(unittest.TestCase):
    def test_each_form(self) -> None:
        asked = "<s><|turn|>user\nhi<|end|>\n<|turn|>assistant\n"
        answered = asked + "[[hé 😀<|end|>]]\n"
        again = "<|turn|>user\nhi<|end|>\n<|turn|>assistant\n[[hi<|end|>]]\n"
        shared = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hé 😀"}]
        long = chat("hi", "hé 😀", "hi", "hi")
        unlearnt = [long[0], long[1] | {"weight": 0}, *long[2:]]
        cases: list[tuple[dict[str, Any], str]] = [
            ({"text": "hello there"}, "<s>[[hello there</s>]]"),
            ({"text": "<s>hello</s>"}, "<s>[[hello</s>]]"),
            ({"prompt": "say", "completion": " hello"}, "<s>say[[ hello</s>]]"),
            ({"messages": long, "prompt": "hi"}, answered + again),
            ({"messages": unlearnt}, asked + "hé 😀<|end|>\n" + again),
            ({"prompt": long[:3], "completion": long[3:]}, asked + "hé 😀<|end|>\n" + again),
            ({"conversations": shared}, answered),
            ({"instruction": "hi", "input": "", "output": "hé 😀", "text": "no"}, answered),
            (
                {"instruction": "hi", "input": "you", "output": "hé 😀"},
                answered.replace("hi", "hi\n\nyou"),
            ),
            (
                {
                    "input_ids": [0, 2, 3, 1],
                    "labels": [0, -100, 3, 1],
                    "attention_mask": [1, 1, 1, 0],
                },
                "<s><|turn|>[[<|end|>]]",
            ),
        ]
        path = write("forms.jsonl", [record for record, _ in cases] + [{"text": ""}])
        self.assertEqual(documents(path), [expected for _, expected in cases])
        printed = run(path)
        self.assertIn("10 documents", printed)
        self.assertIn("left out 1 empty", printed)
        self.assertIn(cases[0][1], printed)
        path = write("other.jsonl", [{"Q": "hi", "completion": "hé 😀"}])
        self.assertEqual(documents(path, "--rename", "q=prompt", "--chat"), [answered])

    def test_templates(self) -> None:
        loop = "{% for m in messages %}"
        cases = {
            # The last answer alone gets a thinking block, and the end gets one more token.
            loop + "<|turn|>{% if loop.last and m.role == 'assistant' %}(){% endif %}"
            "{{ m.content | trim }}<|end|>{% endfor %}"
            "{{ '<|turn|>' if add_generation_prompt else eos_token }}": (
                "<|turn|>a<|end|><|turn|>[[a<|end|>]]<|turn|>c<|end|><|turn|>[[()d<|end|>]]</s>"
            ),
            loop + "{% if m.role == 'user' %}<s>Q {{ m.content }} A{% else %} "
            "{{ m.content | trim }} </s>{% endif %}{% endfor %}": (
                "<s>Q a A[[ a </s>]]<s>Q c A[[ d </s>]]"
            ),
            loop + "<|turn|>{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}"
            "{{ m.content }}<|end|>{% endgeneration %}{% endif %}{% endfor %}"
            "{{ '<|turn|>' if add_generation_prompt }}": (
                "<|turn|>a<|turn|>[[a<|end|>]]<|turn|>c<|turn|>[[d <|end|>]]"
            ),
            loop + "\n{{ '\n' + m.role[0] }}:{{ m.content }}{% endfor %}"
            "{{ '\na:' if add_generation_prompt }}": "\nu:a\na:[[a]]\nu:c\na:[[d </s>]]",
        }
        path = write("chat.jsonl", [{"messages": chat("a", "a", "c", "d ")}])
        for template, expected in cases.items():
            self.assertEqual(documents(path, "--chat-template", write("t", template)), [expected])

    def test_each_kind_of_file(self) -> None:
        rows = [{"prompt": f'é, "{i}"\n' * (1 + i**5), "completion": "a;b"} for i in range(6)]
        lines = write("clean.jsonl", rows).read_text()
        run(HERE / "clean.jsonl")
        expected = stored()
        paths = [
            write("array.json", json.dumps(rows, indent=2)),
            write("line.JSON", json.dumps(rows)),
            write("windows.jsonl", lines.replace("\n", "\r\n\r\n").encode("utf-16")),
            write("packed.jsonl.gz", gzip.compress(lines.encode())),
            HERE / "table.parquet",
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), paths[-1])
        for mark in ",;\t":
            table = io.StringIO()
            table.write("A title\r\n")
            cells = [["Prompt ", "completion"], *(list(row.values()) for row in rows), ["", ""]]
            csv.writer(table, delimiter=mark).writerows(cells)
            paths.append(write(f"{ord(mark)}.csv", table.getvalue().encode("utf-8-sig")))
        for path in paths:
            run(path)
            self.assertEqual(stored(), expected, path)

    def test_long_text_is_as_if_whole(self) -> None:
        words = [*tiny_tokenizer.WORDS.split(" "), "😀", "  ", "x" * 300]
        text = " ".join(random.Random(0).choices(words, k=20000))
        run(write("book.txt", text.replace("\n", "\r\n")))
        self.assertTrue([d.ids for d in stored()] == [ENCODER.tokenizer(text)["input_ids"] + [1]])

    def test_memory_is_bounded(self) -> None:
        path = write("large.json", json.dumps([{"text": "a", "notes": "x" * 20000}] * 1000))
        tracemalloc.start()
        run(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        self.assertLess(peak, path.stat().st_size / 5)

    def test_holding_out(self) -> None:
        path = write("many.jsonl", [{"text": str(i % 200)} for i in range(400)])
        run(path, "--val-out", HERE / "val.h5", "--val-fraction", "0.25")
        train, val = ([tuple(d.ids) for d in stored(name)] for name in ("out.h5", "val.h5"))
        self.assertEqual((len(train) + len(val), set(train) & set(val)), (400, set()))
        self.assertAlmostEqual(len(val), 100, delta=40)

    def test_bad_records_are_named(self) -> None:
        good = '{"text": "a"}\n\n'
        cases: list[tuple[str, str | bytes, str]] = [
            ("a.jsonl", good + '{"text": "a\n' + good, "a.jsonl:3: not valid JSON"),
            ("a.jsonl", good + '{"text": "a"\n' + good, "a.jsonl:3: not valid JSON"),
            ("a.jsonl", good + '{"txt": "a"}', "a.jsonl:3: it has txt"),
            ("a.jsonl", good + '{"text": "\\ud83d"}', ":3: text has half"),
            ("a.jsonl", good + json.dumps({"messages": chat("a")}), ":3: it has no message"),
            ("a.jsonl", good + '{"messages": [{"role": "cat"}]}', ":3: messages[0] has the role"),
            ("a.jsonl", good + '{"input_ids": [1, 2], "labels": [2, 3]}', ":3: labels[0] is 2"),
            ("a.jsonl", good + '{"input_ids": [1, 999]}', ":3: the id 999"),
            ("a.json", '[{"text": "a"},\n{"text": null}]', "a.json:2: it has text (null)"),
            ("a.json", '[{"text": "a"},\n', "ends inside its array"),
            ("a.csv", 'text,n\n"a\nb",1\na,b,c\n', "a.csv:4: it has 3 fields"),
            ("a.csv", 'text\na\n"b\nc\n', "a.csv:3: not valid CSV"),
            ("a.txt", b"a\ncaf\xe9\n", "a.txt:2: this has a NUL or is not utf-8"),
            ("a.txt", good, "looks like JSON"),
            ("a.parquet", good, "a.parquet: "),
            ("a.jsonl", "", "none to learn"),
        ]
        before = write("out.h5", "an earlier result").read_bytes()
        for name, content, message in cases:
            with self.assertRaises(SystemExit) as raised:
                run(write(name, content))
            self.assertIn(message, str(raised.exception))
        self.assertEqual(((HERE / "out.h5").read_bytes(), list(HERE.glob("*.tmp"))), (before, []))
        self.assertIn("1 bad", run(write("a.jsonl", good + "{}"), "--skip-bad"))
        path = write("a.txt", b"caf\xe9")
        self.assertEqual(documents(path, "--encoding", "cp1252"), ["<s>[[café</s>]]"])


if __name__ == "__main__":
    with SCRATCH:
        unittest.main()

"""Fine-tunes the real SmolLM2-135M-Instruct (a download of 270 MB) to answer like a pirate.

A language model wrote the conversations in pirate.jsonl. TESSERA_BIN has the programs.
"""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from tessera import prepare
from transformers import AutoModelForCausalLM, AutoTokenizer

BIN = Path(os.environ["TESSERA_BIN"])
MODEL = snapshot_download(
    "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
)
HELD_OUT = "What is the capital of France?"


def load(folder: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def answer(model: Any, folder: str | Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": HELD_OUT}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    ids = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    text: str = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])
    print(f"{HELD_OUT} {text}")
    return text


class Chat(unittest.TestCase):
    def setUp(self) -> None:
        self.here = Path(tempfile.mkdtemp(dir=BIN.parent))  # /tmp may be small
        self.addCleanup(shutil.rmtree, self.here)
        chats = Path(__file__).with_name("pirate.jsonl")
        prepare.main(["--model", MODEL, "--out", str(self.here / "data.h5"), str(chats)])

    def launch(self, ranks: int, flags: str) -> subprocess.Popen[str]:
        common = "--data data.h5 --epochs 3 --save run --resume auto --keep 1 --log log --json"
        words = [str(BIN / "tessera-llama"), "--model", MODEL, *f"{common} {flags}".split()]
        launcher = [os.environ.get("TESSERA_MPIEXEC", "mpirun"), "-n", str(ranks)]
        return subprocess.Popen(
            launcher + words,
            cwd=self.here,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def train(self, flags: str) -> Path:
        """On 2x2 until a rank is killed, a step or more after a save, and from there on 2x1."""
        flags += " --pack --shuffle --batch 2 --seq 112 --dp 2 --tp 2 --save-every 5"
        with self.launch(4, flags) as job:
            assert job.stdout
            saved = False
            for line in job.stdout:
                print(line[:100].rstrip())
                if saved and line.startswith('{"step"'):
                    children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text()
                    os.kill(int(children.split()[-1]), signal.SIGKILL)
                    break
                saved |= line.startswith("saved")
            job.communicate()
        self.assertTrue(saved and job.returncode != 0)
        before = list(map(json.loads, (self.here / "log").read_text().splitlines()))

        with self.launch(2, "--dp 2 --stored-settings") as job:
            printed = job.communicate()[0]
        self.assertEqual(job.returncode, 0, printed)
        after = [json.loads(line) for line in printed.splitlines() if line.startswith('{"step"')]
        print([(step["step"], round(step["loss"], 4)) for step in after])
        self.assertTrue(5 < after[0]["step"] <= len(before) + 1 and after[-1]["epoch"] == 3)
        for old, new in zip(before[after[0]["step"] - 1 :], after, strict=False):
            self.assertEqual(old["targets"], new["targets"])
            self.assertAlmostEqual(old["loss"], new["loss"], delta=1e-4)
        return self.here / f"run/step-{after[-1]['step']}"

    def export(self, checkpoint: Path, *flags: str) -> Path:
        subprocess.check_call([BIN / "tessera", "convert", checkpoint, self.here / "tuned", *flags])
        return self.here / "tuned"

    def assert_taught(self, text: str) -> None:
        self.assertRegex(text, r"^Arr, .*Paris.*, matey!<\|im_end\|>$")

    def test_before(self) -> None:
        self.assertNotIn("matey", answer(load(MODEL), MODEL))

    def test_in_full(self) -> None:
        flags = ["--to", "safetensors", "--only", "model", "--config", MODEL, "--dtype", "source"]
        tuned = self.export(self.train("--lr 1e-4"), *flags)
        sizes = [Path(folder, "model.safetensors").stat().st_size for folder in (tuned, MODEL)]
        self.assertAlmostEqual(sizes[0] / sizes[1], 1, delta=0.01)
        self.assert_taught(answer(load(tuned), tuned))

    def test_with_lora(self) -> None:
        tuned = self.export(self.train("--lr 1e-3 --lora 8"), "--to", "peft")
        self.assert_taught(answer(PeftModel.from_pretrained(load(MODEL), tuned), MODEL))


if __name__ == "__main__":
    unittest.main()

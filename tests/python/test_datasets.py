"""The trainer on datasets that h5py and tessera-prepare wrote, against transformers on each
document alone. TESSERA_BIN has the programs."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import h5py
import numpy as np
import tiny_tokenizer
import torch
from tessera import prepare
from transformers import AutoModelForCausalLM

TRAINER = Path(os.environ["TESSERA_BIN"], "tessera-llama")
FIXTURES = Path(__file__).resolve().parents[1] / "oracle/fixtures"
STARTS = [0, 5, 6, 16, 29, 31, 44, 48]  # the last is the end
TOKENS = np.random.default_rng(0).integers(4, 37, 49)
MASK = np.random.default_rng(1).random(49) < 0.6


def expected_losses(folder: Path, pieces: list[tuple[int, int]]) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    adamw = torch.optim.AdamW(model.parameters(), 1e-3, (0.7, 0.8), 1e-4, weight_decay=0)
    ids = torch.tensor(TOKENS)
    labels = ids.masked_fill(~torch.tensor(MASK), -100)
    labels[STARTS] = -100
    losses = []
    for _ in range(3):
        logits = torch.cat([model(ids[None, a:b]).logits[0] for a, b in pieces])
        loss = torch.nn.functional.cross_entropy(logits, labels[1:])
        adamw.zero_grad()
        loss.backward()
        adamw.step()
        losses.append(loss.item())
    return losses


class Datasets(unittest.TestCase):
    def setUp(self) -> None:
        self.here = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.here)

    def train(self, ranks: int, model: Path, flags: str) -> subprocess.CompletedProcess[str]:
        words = [os.environ.get("TESSERA_MPIEXEC", "mpirun"), "-n", str(ranks), str(TRAINER)]
        words += ["--model", str(model), "--data", "set.h5", "--json", *flags.split()]
        done = subprocess.run(words, cwd=self.here, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done

    def test_losses(self) -> None:
        with h5py.File(self.here / "set.h5", "w") as file:
            file.create_dataset("tokens", data=TOKENS.astype(">u8"), compression="gzip")
            file["loss_mask"], file["document_starts"] = MASK, STARTS
        common = "--epochs 3 --beta1 0.7 --beta2 0.8 --eps 1e-4 --weight-decay 0 --clip 0"
        cases = {"--pack --seq 24 --batch 2": STARTS, "--seq 12 --batch 4": [*STARTS, 12, 24, 36]}
        for model in (FIXTURES / "tiny", FIXTURES / "families/gemma3_text"):
            for flags, cuts in cases.items():
                edges = sorted(cuts)
                expected = expected_losses(model, list(zip(edges, edges[1:], strict=False)))
                for ranks, mesh in ((1, ""), (4, "--dp 2 --tp 2 --shuffle --recompute")):
                    lines = self.train(ranks, model, f"{common} {flags} {mesh}").stdout
                    found = [json.loads(line)["loss"] for line in lines.splitlines()]
                    print(model.name, flags, mesh, np.abs(np.subtract(found, expected)).max())
                    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)

    def test_another_tokenizer_gets_a_warning(self) -> None:
        model = self.here / "model"
        tiny_tokenizer.save(model)
        config = json.loads((FIXTURES / "tiny/config.json").read_text()) | {"vocab_size": 300}
        (model / "config.json").write_text(json.dumps(config))
        (self.here / "a.txt").write_text(tiny_tokenizer.WORDS)
        prepare.main([f"--model={model}", f"--out={self.here}/set.h5", f"{self.here}/a.txt"])
        stored = json.loads((model / "tokenizer.json").read_text())
        (model / "tokenizer.json").write_text(json.dumps(stored, sort_keys=True))
        self.assertNotIn("warning", self.train(1, model, "--seq 4 --steps 1").stderr)
        vocab = stored["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
        (model / "tokenizer.json").write_text(json.dumps(stored))
        self.assertIn("another tokenizer", self.train(1, model, "--seq 4 --steps 1").stderr)


if __name__ == "__main__":
    unittest.main()

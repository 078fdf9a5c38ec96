"""tessera-tensorboard, read back by TensorBoard's own loader."""

import json
import tempfile
import unittest
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tessera import board


def lines(steps: range, loss: float) -> str:
    return "".join(json.dumps({"step": step, "loss": loss}) + "\n" for step in steps)


def curve(reader: EventAccumulator, tag: str = "loss") -> list[tuple[int, float]]:
    return [(point.step, point.value) for point in reader.Reload().Scalars(tag)]


class Curves(unittest.TestCase):
    def test_resume_and_roll_back(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            log, folder = Path(scratch, "log"), Path(scratch, "board")
            follower = board.Follower(log, board.Board(folder))

            def append(text: str) -> None:
                with log.open("a") as file:
                    file.write(text)
                follower.catch_up()

            append(lines(range(1, 4), 1) + '{"step": 4, "lo')
            running = EventAccumulator(str(folder))
            self.assertEqual(curve(running), [(1, 1), (2, 1), (3, 1)])
            append('ss": 1}\n{"step": 5, "l\n' + lines(range(5, 7), 2))
            self.assertEqual(curve(running)[3:], [(4, 1), (5, 2), (6, 2)])
            append(lines(range(3, 5), 3) + '{"step": 2, "val_loss": 7}\n')
            expected = [(1, 1), (2, 1), (3, 3), (4, 3)]
            self.assertEqual(curve(running), expected)
            follower.board.close()

            board.main([str(log), str(folder), "--once"])
            fresh = EventAccumulator(str(folder), purge_orphaned_data=False)
            self.assertEqual((curve(fresh), curve(fresh, "val_loss")), (expected, [(2, 7)]))


if __name__ == "__main__":
    unittest.main()

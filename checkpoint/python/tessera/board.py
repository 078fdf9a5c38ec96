"""Follows the file that `tessera-llama --log` writes, into a folder for `tensorboard --logdir`.

When a run goes back to a checkpoint, the steps that it abandons leave the curves.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

SUFFIX = ".tessera"  # of the event files that are ours to replace

Point = tuple[int, float, dict[str, float]]  # a step, when it was seen, and its values


class Board:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.writer: Any = None
        self.points: list[Point] = []
        self.written: int | None = None  # how many of them the event file has; None if it is wrong

    def add(self, line: bytes) -> None:
        record = json.loads(line)
        step = int(record.pop("step"))
        values = {
            key: math.nan if value is None else float(value)
            for key, value in record.items()
            if value is None or isinstance(value, int | float)
        }
        if "loss" not in values and self.points and self.points[-1][0] >= step:
            # Only a validation, of a checkpoint: it abandons nothing.
            same = [point for point in self.points if point[0] == step]
            if same:
                same[0][2].update(values)
            else:
                self.points.append((step, time.time(), values))
                self.points.sort(key=lambda point: point[0])
            self.written = None
            return
        while self.points and self.points[-1][0] >= step:
            self.points.pop()
            self.written = None
        self.points.append((step, time.time(), values))

    def write(self) -> None:
        """An event file only grows, so a changed history takes a new one. Its first event makes a
        TensorBoard that is running forget the old."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        if self.written is None:
            self.close()
            for old in self.folder.glob(f"events.out.tfevents.*{SUFFIX}"):
                old.write_bytes(b"")  # a TensorBoard that is reading it would stall if it went
            self.writer = EventFileWriter(str(self.folder), filename_suffix=SUFFIX)
            start = SessionLog(status=SessionLog.START)
            self.writer.add_event(Event(wall_time=time.time(), step=0, session_log=start))
        for step, seen, values in self.points[self.written :]:
            scalars = [Summary.Value(tag=key, simple_value=value) for key, value in values.items()]
            self.writer.add_event(Event(wall_time=seen, step=step, summary=Summary(value=scalars)))
        self.written = len(self.points)
        self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()
        self.writer = None


class Follower:
    def __init__(self, log: Path, board: Board) -> None:
        self.log, self.board = log, board
        self.offset = self.lines = 0
        self.last = b""  # the line that ends at `offset`

    def read(self, file: BinaryIO) -> None:
        file.seek(self.offset - len(self.last))
        if file.read(len(self.last)) != self.last:  # another file has taken the name
            self.offset = self.lines = file.seek(0)
            self.last, self.board.points, self.board.written = b"", [], None
        for line in file:
            if not line.endswith(b"\n"):
                break
            self.offset, self.lines, self.last = self.offset + len(line), self.lines + 1, line
            try:
                if line.strip():
                    self.board.add(line)
            except (ValueError, KeyError, TypeError, AttributeError):
                print(f"{self.log}:{self.lines}: not a step's record; skipped", file=sys.stderr)

    def catch_up(self) -> None:
        with self.log.open("rb") as file:
            self.read(file)
        self.board.write()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("tessera-tensorboard", description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--once", action="store_true", help="stop at the end of the file")
    args = parser.parse_args(argv)
    follower = Follower(args.log, Board(args.folder))
    try:
        if args.once:
            follower.catch_up()
        elif not args.log.exists():
            print(f"waiting for {args.log}", file=sys.stderr)
        while not args.once:
            if args.log.exists():
                follower.catch_up()
            time.sleep(1)
    except ModuleNotFoundError as error:
        sys.exit(f"{parser.prog}: {error}; `pip install tensorboard` brings it")
    except OSError as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        pass
    finally:
        follower.board.close()


if __name__ == "__main__":
    main()

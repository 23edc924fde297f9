"""Runs of `headwise train` that take the machine in short turns, and so meet the same load."""

import itertools
import json
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

TURN = 0.5  # seconds


def metrics_of(folder: Path) -> list[dict[str, Any]]:
    """The lines that are complete so far."""
    file = folder / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def step_times(metrics: list[dict[str, Any]]) -> list[float]:
    return [b - a for a, b in itertools.pairwise([0, *(line["seconds"] for line in metrics)])]


class Run:
    """A run that is stopped between its turns."""

    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self.process, self.folder = process, folder
        self.cut_steps: set[int] = set()
        process.send_signal(signal.SIGSTOP)

    def take_turn(self) -> bool:
        """Whether it is still running afterwards."""
        self.process.send_signal(signal.SIGCONT)
        time.sleep(TURN)
        self.process.send_signal(signal.SIGSTOP)
        self.cut_steps.add(len(metrics_of(self.folder)))
        if self.process.poll():
            raise SystemExit("headwise train failed")
        return self.process.returncode is None

    def mean_step(self) -> float:
        """Without the steps whose clock ran on through the others' turns."""
        times = step_times(metrics_of(self.folder))
        whole = [seconds for step, seconds in enumerate(times) if step not in self.cut_steps]
        return sum(whole) / len(whole)


@contextmanager
def started(command: list[str]) -> Iterator[Run]:
    with TemporaryDirectory() as folder:
        flags = ["--device", "cpu", "--out", folder]
        quiet = subprocess.DEVNULL
        with subprocess.Popen([*command, *flags], stdout=quiet, stderr=quiet) as process:
            try:
                yield Run(process, Path(folder))
            finally:
                process.kill()


def in_turns(
    commands: list[list[str]], between: Callable[[], None] = lambda: None
) -> list[tuple[float, dict[str, Any]]]:
    """Each run's mean step and last metrics, once one of them has ended."""
    with ExitStack() as stack:
        runs = [stack.enter_context(started(command)) for command in commands]
        while all([run.take_turn() for run in runs]):
            between()
        return [(run.mean_step(), metrics_of(run.folder)[-1]) for run in runs]

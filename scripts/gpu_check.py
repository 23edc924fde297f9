"""Builds, tests and times headwise on one device, with no network, and prints one table."""

import argparse
import json
import math
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu-check"
LOGS = BUILD / "logs"
PROGRAM = BUILD / "bin" / "headwise"


class CheckFailed(Exception):
    pass


def run(*command: object) -> str:
    """The command's output, which is also added to the log."""
    words = [str(word) for word in command]
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, errors="replace")
    with (LOGS / "commands.log").open("a") as log:
        log.write(f"$ {' '.join(words)}\n{result.stdout}{result.stderr}\n")
    if result.returncode != 0:
        lines = (result.stdout + result.stderr).strip().splitlines()
        raise CheckFailed(lines[-1] if lines else f"exit code {result.returncode}")
    return result.stdout


class Checks:
    def __init__(self, device: str, text: Path | None) -> None:
        self.device = device
        self.on_gpu = device == "cuda"
        self.dtype = "bfloat16" if self.on_gpu else "float32"
        self.text = text.resolve() if text else self.made_up_text()
        self.baseline_ms: dict[str, float] = {}

    @staticmethod
    def made_up_text() -> Path:
        chance = random.Random(0)
        words = [
            "".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 8))) for _ in range(500)
        ]
        (LOGS / "text.txt").write_text(" ".join(chance.choices(words, k=20_000)))
        return LOGS / "text.txt"

    def build(self) -> str:
        bundle = [f"-DHEADWISE_BUNDLE={ROOT / 'bundle'}"] if (ROOT / "bundle").is_dir() else []
        graphs = f"-DHEADWISE_REQUIRE_CUDA_GRAPHS={'ON' if self.on_gpu else 'OFF'}"
        python = f"-DPython_EXECUTABLE={sys.executable}"
        run("cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", graphs, python, *bundle)
        run("cmake", "--build", BUILD, "--target", "headwise_program", "library_tests")
        return "from the bundle" if bundle else "from the system's packages"

    def tests(self) -> str:
        report = LOGS / "tests.json"
        only = f"--gtest_filter=*/{self.device}_*-*PastTwoToThe31*"
        run(BUILD / "tests" / "library_tests", only, f"--gtest_output=json:{report}")
        suites = json.loads(report.read_text())["testsuites"]
        results = [test["result"] for suite in suites for test in suite["testsuite"]]
        if not results or "SKIPPED" in results:
            raise CheckFailed(f"{results.count('SKIPPED')} of {len(results)} tests were skipped")
        return f"{len(results)} passed"

    def report_of(self, *command: object) -> Any:
        common = ["--device", self.device, "--dtype", self.dtype, "--seconds", 0.2, "--json"]
        return json.loads(run(PROGRAM, *command, *common))

    def bench(self, row: str) -> str:
        (found,) = self.report_of("bench", "--row", row)["rows"]
        passes = (name for name in ("forward", "both") if name in found)
        return ", ".join(f"{name} {found[name]['ratio']:.2f}x LibTorch" for name in passes)

    def compare(self) -> str:
        contenders = self.report_of("compare")["shapes"][0]["contenders"]
        times = [each["forward_ms"] + each["backward_ms"] for each in contenders]
        return f"all agree; fused is {times[1] / times[3]:.2f}x per-head"

    def train(self, recipe: str, graph: bool, *options: object) -> list[dict[str, float]]:
        out = LOGS / f"{recipe}{'-graph' if graph else ''}"
        graphed = ["--cuda-graph"] if graph else []
        run(PROGRAM, "train", recipe, "--out", out, "--device", self.device, *graphed, *options)
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]

    def reverse(self, graph: bool) -> str:
        last = self.train("reverse", graph)[-1]
        summary = f"{last['val_accuracy']:.1%} exact in {last['seconds']:.1f} s"
        if last["val_accuracy"] < 0.99:
            raise CheckFailed(summary)
        return summary

    def settings(self, recipe: str) -> list[str]:
        """Part of a run; on a CPU, only enough of char-gpu to show that it runs."""
        small = not self.on_gpu and recipe == "char-gpu"
        return ["train.steps=10", "train.batch=2"] if small else ["train.steps=200"]

    def baseline(self, recipe: str) -> str:
        script = [sys.executable, "scripts/baseline.py", f"models/{recipe}.json"]
        flags = ["--text", self.text, "--device", self.device, "--set", *self.settings(recipe)]
        report = json.loads(run(*script, *flags))
        self.baseline_ms[recipe] = report["step_ms"]
        return f"{report['step_ms']:.2f} ms a step, held-out loss {report['val_loss']:.3f}"

    def characters(self, recipe: str, graph: bool) -> str:
        lines = self.train(recipe, graph, "--text", self.text, "--set", *self.settings(recipe))
        middle, last = lines[len(lines) // 2 - 1], lines[-1]
        if not last["val_loss"] < lines[0]["loss"]:
            raise CheckFailed(f"the loss went from {lines[0]['loss']} to {last['val_loss']}")
        step_ms = 1000 * (last["seconds"] - middle["seconds"]) / (last["step"] - middle["step"])
        ratio = self.baseline_ms.get(recipe, math.nan) / step_ms
        return (
            f"{step_ms:.2f} ms a step, held-out loss {last['val_loss']:.3f}, {ratio:.2f}x PyTorch"
        )

    def all(self) -> dict[str, Callable[[], str]]:
        modes = {"": False, ", CUDA graph": True} if self.on_gpu else {"": False}
        checks: dict[str, Callable[[], str]] = {"build": self.build, "device tests": self.tests}
        for row in ("char", "gpt2", "long", "grouped", "dropout", "window", "padded", "decode"):
            checks[f"bench {row}"] = partial(self.bench, row)
        checks["compare"] = self.compare
        for label, graph in modes.items():
            checks[f"reverse{label}"] = partial(self.reverse, graph)
        for recipe in ("char-small", "char-gpu"):
            checks[f"{recipe}, PyTorch"] = partial(self.baseline, recipe)
            for label, graph in modes.items():
                checks[f"{recipe}{label}"] = partial(self.characters, recipe, graph)
        return checks


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--text", type=Path, help="a text to train on; by default, made-up words")
    arguments = parser.parse_args()
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir(parents=True)

    failures = 0
    print(f"{'check':<26}{'result':<8}{'time':>6}  detail", flush=True)
    for name, check in Checks(arguments.device, arguments.text).all().items():
        start = time.monotonic()
        try:
            result, detail = "ok", check()
        except CheckFailed as failure:
            result, detail = "FAILED", str(failure)
            failures += 1
        print(f"{name:<26}{result:<8}{time.monotonic() - start:>5.0f}s  {detail}", flush=True)
        if failures and name == "build":
            break
    print(f"\n{failures} failed on {arguments.device}; the log is {LOGS / 'commands.log'}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

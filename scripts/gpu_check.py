"""Builds, tests and times headwise on one device, with no network, and prints one table."""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "gpu-check"

# Test suites that share a process. Those named nowhere here make up one more check.
GPU_SUITES = {
    "flash-backend": ["CudaFlash"],
    "fused-kernels": ["FusedKernels"],
    "layers": ["GpuLayers"],
    "graphs": ["CudaGraphs", "LargeCudaGraphs", "GpuTraining"],
}
SUITES = {
    "known-answers": ["KnownAnswers"],
    "properties": ["Properties"],
    "training": ["Training"],
}
BENCH_ROWS = "toy,char,gpt2,long,grouped,dropout,window,packed,padded,bias,decode"
PEER_ROWS = [
    row["name"] for row in json.loads((ROOT / "benchmarks/shapes.json").read_text())["gpu"]
]


# Runs a command, and ends all that it started once standard input closes. That also happens when
# this process is killed. Launchers such as ninja and torchrun get a moment to pass the signal on.
UNTIL_INPUT_CLOSES = """
exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill -TERM 0; sleep 2; kill -KILL 0) &
exec "$@" 3<&-
"""


class CheckFailed(Exception):
    pass


@dataclass
class Shell:
    """Runs one check's commands, each in a process of its own, into one log and by one deadline."""

    log: Path
    deadline: float

    def run(self, *command: object, **environment: str) -> str:
        words = [str(word) for word in command]
        with self.log.open("a") as log, tempfile.TemporaryFile("w+", errors="replace") as output:
            print("$", *words, file=log, flush=True)
            process = subprocess.Popen(
                ["sh", "-c", UNTIL_INPUT_CLOSES, "sh", *words],
                cwd=ROOT,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=log,
                start_new_session=True,
            )
            try:
                status = process.wait(self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise CheckFailed("timed out") from None
            finally:
                process.communicate()  # which closes its input
                output.seek(0)
                log.write(text := output.read())
        if status != 0:
            raise CheckFailed(f"exit status {status}")
        return text


@dataclass
class Check:
    name: str
    seconds: float
    action: Callable[[Shell], str]
    alone: bool = True  # false if it times nothing, and so may run beside its neighbours


def made_up_text(path: Path) -> Path:
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 8))) for _ in range(500)]
    path.write_text(" ".join(chance.choices(words, k=20_000)))
    return path


def made_up_table(path: Path) -> Path:
    """Rows of letters and their first one. A few are long, so batches differ in length."""
    chance = random.Random(0)
    cells = ["".join(chance.choices("abcd", k=100 if n % 200 == 0 else 8)) for n in range(2000)]
    path.write_text("text,label\n" + "".join(f"{cell},{cell[0]}\n" for cell in cells))
    return path


def sanitizer(tool: str) -> list[object]:
    return ["compute-sanitizer", "--error-exitcode", 1, "--tool", tool]


class Checks:
    def __init__(self, target: str, text: Path | None, scratch: Path) -> None:
        self.on_gpu, self.on_stand_in = target == "cuda", target == "stand-in"
        self.device = "cpu" if target == "cpu" else "cuda"
        self.python_device = "cuda" if self.on_gpu else "cpu"  # Python cannot load the stand-in
        self.program = BUILD / ("tests/headwise-stand-in" if self.on_stand_in else "bin/headwise")
        self.test_program = "stand_in_tests" if self.on_stand_in else "library_tests"
        self.kernel_program = "cuda_gpu_tests" if self.on_gpu else "cuda_emulated_tests"
        self.scratch = scratch
        self.text = text.resolve() if text else made_up_text(scratch / "text.txt")
        self.table = made_up_table(scratch / "table.csv")
        self.baseline_ms: dict[str, dict[str, float]] = {}  # by recipe and peer

    def headwise(self, shell: Shell, *arguments: object) -> str:
        """It keeps the GPU's profile beside the build, so the user's own plays no part."""
        flags = ["--device", self.device]
        return shell.run(self.program, *arguments, *flags, XDG_CACHE_HOME=str(BUILD / "cache"))

    def tune(self, shell: Shell) -> str:
        start = time.monotonic()
        profile = json.loads(text := self.headwise(shell, "tune", "--json"))
        (shell.log.parent / "profile.json").write_text(text)
        rows = profile["rows"]
        wins = sum(row["both_ms"]["flash"] < row["both_ms"]["torch"] for row in rows)
        fused = [row["kind"] for row in profile["layers"] if row["fused_ms"] < row["torch_ms"]]
        times = f"attention wins {wins} of {len(rows)} rows, and of the layers {fused}"
        took = f"tuned in {time.monotonic() - start:.0f} s"
        return "the kernels agree with their formulas; " + self.timed(f"{times}; {took}")

    def timed(self, figures: str) -> str:
        return "a stand-in's times mean nothing" if self.on_stand_in else figures

    def build(self, shell: Shell) -> str:
        bundle = [f"-DHEADWISE_BUNDLE={ROOT / 'bundle'}"] if (ROOT / "bundle").is_dir() else []
        needs = ("REQUIRE_CUDA_GRAPHS", "CUDA_KERNEL")
        cuda = [f"-DHEADWISE_{each}={'ON' if self.on_gpu else 'OFF'}" for each in needs]
        python = f"-DPython_EXECUTABLE={sys.executable}"
        shell.run("cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *cuda, python, *bundle)
        program = "headwise-stand-in" if self.on_stand_in else "headwise_program"
        targets = [self.kernel_program, program, self.test_program, "headwise_python"]
        shell.run("cmake", "--build", BUILD, "--target", *targets)
        return "from the bundle" if bundle else "from the system's packages"

    def suites(self, names: list[str], but: list[str], shell: Shell) -> str:
        wanted, unwanted = ([f"On*/{s}.*/{self.device}_*" for s in each] for each in (names, but))
        too_large = [] if self.on_gpu else ["*PastTwoToThe31*"]
        pattern = ":".join(wanted) + "-" + ":".join([*unwanted, *too_large])
        return self.tests([BUILD / "tests" / self.test_program], pattern, shell)

    def kernel(self, pattern: str, tool: str | None, shell: Shell) -> str:
        """The CUDA kernel's own tests, perhaps under one of compute-sanitizer's tools."""
        program = BUILD / "tests/cuda" / self.kernel_program
        return self.tests([*(sanitizer(tool) if tool else []), program], pattern, shell)

    def layers_under(self, tool: str, shell: Shell) -> str:
        command = [*sanitizer(tool), BUILD / "tests" / self.test_program]
        # Without its cache, each tensor is an allocation of its own, whose bounds the tool knows.
        return self.tests(
            ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *command], "*AtAnyWidth*", shell
        )

    def tests(self, command: list[Any], all_wanted: str, shell: Shell) -> str:
        report = self.scratch / f"{shell.log.stem}.json"
        environment = {
            "HEADWISE_LARGE_TESTS": "1",
            "XDG_CACHE_HOME": str(self.scratch),  # which has no profile
            "OMP_NUM_THREADS": "2",  # the checks already fill the cores
        }

        def results(pattern: str) -> list[dict[str, Any]]:
            report.unlink(missing_ok=True)
            flags = [f"--gtest_filter={pattern}", f"--gtest_output=json:{report}"]
            try:
                shell.run(*command, *flags, **environment)
            except CheckFailed:
                if not report.exists() or json.loads(report.read_text())["failures"] == 0:
                    raise
            found = json.loads(report.read_text())["testsuites"]
            return [test for suite in found for test in suite["testsuite"]]

        tests = results(all_wanted)
        skipped = sum(test["result"] == "SKIPPED" for test in tests)
        if skipped or not tests:
            raise CheckFailed(f"{skipped} of {len(tests)} tests were skipped")
        failed = [f"{test['classname']}.{test['name']}" for test in tests if "failures" in test]
        if failed:  # one CUDA error fails every later test in its process
            alone = [name for name in failed if "failures" in results(name)[0]]
            raise CheckFailed(f"{len(failed)} of {len(tests)} failed; these alone too: {alone}")
        return f"{len(tests)} passed"

    def python(self, shell: Shell, *command: object) -> str:
        torch = Path(shell.run("cmake", "-P", "cmake/LocateLibTorch.cmake").strip())
        path = os.pathsep.join([str(BUILD / "python"), str(torch.parent)])
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # the checks already fill the cores
        return shell.run(sys.executable, *command, PYTHONPATH=path, **threads)

    def package(self, shell: Shell) -> str:
        return self.python(shell, "tests/python/package_on_device.py", self.python_device).strip()

    def report_of(self, shell: Shell, *command: object) -> Any:
        dtype = "float32" if self.device == "cpu" else "bfloat16"
        flags = ["--dtype", dtype, "--seconds", 0 if self.on_stand_in else 0.3, "--json"]
        return json.loads(self.headwise(shell, *command, *flags))

    def bench(self, backend: str, shell: Shell) -> str:
        # The emulator is too slow for the larger rows.
        rows = "toy" if self.on_stand_in and backend == "flash" else BENCH_ROWS
        lines = ["ms, and the speed as a multiple of LibTorch's"]
        for row in self.report_of(shell, "bench", "--row", rows, "--backend", backend)["rows"]:
            passes = {name: row[name] for name in ("forward", "both") if name in row}
            times = (f"{name} {p['ms']:.3f}, {p['ratio']:.2f}x" for name, p in passes.items())
            lines.append(f"{row['name']}: {'; '.join(times)}")
        return "agrees with float64; " + self.timed("\n    ".join(lines))

    def peers_agree(self, row: str, shell: Shell) -> str:
        """This also leaves FlexAttention's compiled kernels in its cache."""
        self.python(shell, "benchmarks/gpu_peers.py", row, "--untimed")
        return "all agree"

    def peers(self, shell: Shell) -> str:
        lines = self.python(shell, "benchmarks/gpu_peers.py", *PEER_ROWS).splitlines()
        return "\n    ".join(["milliseconds", *lines])

    def compare(self, shell: Shell) -> str:
        contenders = self.report_of(shell, "compare")["shapes"][0]["contenders"]
        ms = {each["name"]: each["forward_ms"] + each["backward_ms"] for each in contenders}
        backend = "flash" if "fused, flash" in ms else "torch"
        ratio = ms[f"per-head, {backend}"] / ms[f"fused, {backend}"]
        return "all agree; " + self.timed(f"fused is {ratio:.2f}x per-head")

    def train(self, shell: Shell, recipe: str, *options: object) -> list[Any]:
        out = self.scratch / shell.log.stem
        try:
            printed = self.headwise(shell, "train", recipe, "--out", out, *options)
            if "with no graph" in printed or "is no graph" in printed:
                raise CheckFailed("the step could not be captured")
        finally:
            for metrics in out.glob("metrics.jsonl"):
                shutil.copy(metrics, shell.log.with_suffix(".jsonl"))
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]

    def reverse(self, flags: list[str], shell: Shell) -> str:
        accuracy = self.train(shell, "reverse", *flags)[-1]["val_accuracy"]
        if accuracy < 0.99:
            raise CheckFailed(f"only {accuracy:.1%} exact")
        for command in (["generate", "--prompt", "abc>"], ["inspect"]):
            self.headwise(shell, *command, self.scratch / shell.log.stem)
        return f"{accuracy:.1%} exact; generate and inspect run"

    def rows(self, recipe: str, shell: Shell) -> str:
        accuracy = self.train(shell, recipe, "--data", self.table, "--steps", 100)[-1][
            "val_accuracy"
        ]
        if accuracy < 0.95:
            raise CheckFailed(f"only {accuracy:.1%} exact")
        return f"{accuracy:.1%} exact"

    def sweep(self, shell: Shell) -> str:
        flags = [
            "--vary",
            "heads=1,2,4",
            "--seeds",
            2,
            "--steps",
            40,
            "--out",
            self.scratch / "sweep",
        ]
        printed = self.headwise(shell, "sweep", "reverse", *flags)
        if "no graph" in printed or "It diverged" in printed:
            raise CheckFailed("a run diverged, or its step could not be captured")
        return "six runs in one process"

    def ranks(self, shell: Shell) -> str:
        """NCCL allows one rank on each GPU, so with one GPU its group has only that rank."""
        gpus = "import torch; print(torch.cuda.device_count())"
        count = int(self.python(shell, "-c", gpus)) if self.on_gpu else 2
        flags = ["--steps", 20, "--dtype", "float32"]
        alone = self.train(shell, "reverse", *flags)[-1]["loss"]
        launcher = ["-m", "torch.distributed.run", "--no-python", "--nproc-per-node", count]
        out = self.scratch / "under-torchrun"
        command = [self.program, "train", "reverse", "--out", out, "--device", self.device, *flags]
        self.python(shell, *launcher, *command)
        shared = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["loss"]
        if abs(shared - alone) > 0.01:  # a GPU's sums have no fixed order
            raise CheckFailed(f"the loss is {shared} under torchrun, and {alone} alone")
        return f"{'NCCL' if self.on_gpu else 'Gloo'} with {count} in the group matches one process"

    def settings(self, recipe: str) -> list[str]:
        """Part of a run; without a GPU, only enough of char-gpu to show that it runs."""
        small = not self.on_gpu and recipe.startswith("char-gpu")
        return ["train.steps=10", "train.batch=2"] if small else ["train.steps=200"]

    def baseline(self, recipe: str, peer: str, shell: Shell) -> str:
        flags = ["--text", self.text, "--device", self.device, "--set", *self.settings(recipe)]
        flags += ["--compile"] if peer == "compiled" else []
        report = json.loads(
            self.python(shell, "benchmarks/baseline.py", f"models/{recipe}.json", *flags)
        )
        self.baseline_ms.setdefault(recipe, {})[peer] = report["step_ms"]
        return f"held-out loss {report['val_loss']:.3f}; {report['step_ms']:.2f} ms a step"

    def characters(self, recipe: str, flags: list[str], shell: Shell) -> str:
        lines = self.train(
            shell, recipe, *flags, "--text", self.text, "--set", *self.settings(recipe)
        )
        middle, last = lines[len(lines) // 2 - 1], lines[-1]
        if not last["val_loss"] < lines[0]["loss"]:
            raise CheckFailed(f"the loss went from {lines[0]['loss']} to {last['val_loss']}")
        step_ms = 1000 * (last["seconds"] - middle["seconds"]) / (last["step"] - middle["step"])
        speed = f"{step_ms:.2f} ms a step"
        for peer, ms in self.baseline_ms.get(recipe, {}).items():
            speed += f", {ms / step_ms:.2f}x {peer} PyTorch"
        return f"held-out loss {last['val_loss']:.3f}; {self.timed(speed)}"

    def all(self) -> list[Check]:
        """The build, then the most telling checks first."""
        seconds = 120 if self.on_gpu else 900
        suites = SUITES if self.device == "cpu" else GPU_SUITES | SUITES
        named = [suite for group in suites.values() for suite in group]
        modes: dict[str, list[str]] = {"": []}
        if self.device == "cuda":
            modes |= {"-no-graph": ["--no-cuda-graph"], "-float16": ["--dtype", "float16"]}
        if self.on_gpu:  # the emulator is too slow for whole runs
            modes |= {f"-{backend}": ["--backend", backend] for backend in ("torch", "flash")}

        untimed: dict[str, Callable[[Shell], str]] = {}
        if self.on_gpu:
            untimed["primitives"] = partial(self.kernel, "CudaPrimitives.*", None)
        if self.device == "cuda":
            untimed["kernel"] = partial(self.kernel, "For/CudaKernel.*", None)
        if self.on_gpu:
            untimed["kernel-memcheck"] = partial(self.kernel, "For/CudaKernel.*", "memcheck")
            untimed["kernel-racecheck"] = partial(
                self.kernel, "*InEveryVariant/*:*AllKeys/*", "racecheck"
            )
            for tool in ("memcheck", "racecheck"):
                untimed[f"layers-{tool}"] = partial(self.layers_under, tool)
        for name, group in suites.items():
            untimed[name] = partial(self.suites, group, [])
        untimed["other-tests"] = partial(self.suites, ["*"], named)
        untimed["python"] = self.package
        if not self.on_stand_in:
            untimed["ranks"] = self.ranks
        for suffix, flags in modes.items():
            untimed[f"reverse{suffix}"] = partial(self.reverse, flags)
        for recipe in ("pairs", "labels"):
            untimed[recipe] = partial(self.rows, recipe)
        untimed["sweep"] = self.sweep
        for row in PEER_ROWS if self.on_gpu else []:
            untimed[f"peers-{row}"] = partial(self.peers_agree, row)

        timed: dict[str, Callable[[Shell], str]] = {"peers": self.peers} if self.on_gpu else {}
        for backend in ("auto", "torch", "flash"):
            timed[f"bench-{backend}"] = partial(self.bench, backend)
        for recipe in ("char-fast", "char-small", "char-gpu", "char-gpu-fast"):
            for peer in [] if self.on_stand_in else ["eager", "compiled"]:
                timed[f"{recipe}-{peer}"] = partial(self.baseline, recipe, peer)
            for suffix, flags in modes.items():
                timed[f"{recipe}{suffix}"] = partial(self.characters, recipe, flags)
        timed["compare"] = self.compare
        return [
            Check("build", 1800, self.build),
            *([Check("tune", 300, self.tune)] if self.device == "cuda" else []),
            *(  # on 9.0, the driver first compiles the kernel's other variants
                Check(name, seconds * (4 if name.startswith("kernel") else 1), action, alone=False)
                for name, action in untimed.items()
            ),
            *(
                Check(name, seconds * (3 if name.endswith("compiled") else 1), action)
                for name, action in timed.items()
            ),
        ]


def run_check(check: Check, logs: Path) -> tuple[bool, str]:
    """Whether it passed, and its row of the table."""
    start = time.monotonic()
    shell = Shell(logs / f"{check.name}.log", start + check.seconds)
    try:
        result, detail = "ok", check.action(shell)
    except Exception as error:  # a report that cannot be read is a failure like any other
        last_lines = shell.log.read_text(errors="replace").splitlines()[-12:]
        result, detail = "FAILED", "\n    ".join([repr(error), *last_lines])
    seconds = time.monotonic() - start
    return result == "ok", f"{check.name:<22}{result:<8}{seconds:>4.0f} s  {detail}"


def pack(logs: Path, archive: Path) -> None:
    unfinished = archive.with_suffix(".partial")
    with tarfile.open(unfinished, "w:gz") as tar:
        tar.add(logs, "logs")
    unfinished.replace(archive)


def run_checks(checks: list[Check], logs: Path, out: Path) -> int:
    """Prints a row for each, and returns how many failed. Only a failed build stops the rest.

    After every check `out` has the table and an archive of `logs`, in case the run is cut short.
    """
    for folder in (logs, out):
        folder.mkdir(parents=True, exist_ok=True)
    failures = 0
    with (out / "table.txt").open("a") as table:
        for _, neighbours in groupby(checks, lambda check: check.alone and check.name):
            group = list(neighbours)
            for check in group:  # here, since a log that shrinks while it is packed is an error
                (logs / f"{check.name}.log").write_text("")
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                for passed, row in pool.map(partial(run_check, logs=logs), group):
                    failures += not passed
                    for stream in (sys.stdout, table):
                        print(row, file=stream, flush=True)
                    pack(logs, out / "logs.tar.gz")
            if failures and group[0].name == "build":
                break
    return failures


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C would wait for the checks under way
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "stand-in", "cpu"], default="cuda")
    parser.add_argument("--text", type=Path, help="a text to train on; by default, made-up words")
    parser.add_argument(
        "--logs", type=Path, default=BUILD, metavar="DIR", help="gets table.txt and logs.tar.gz"
    )
    parser.add_argument(
        "--only", action="append", metavar="NAME", help="builds, and runs this check; may repeat"
    )
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(arguments.device, arguments.text, Path(scratch)).all()
        names = [check.name for check in checks]
        if unknown := set(arguments.only or []) - set(names):
            parser.error(f"there is no check {min(unknown)}; the checks are {', '.join(names)}")
        chosen = ["build", *(arguments.only or names)]
        failures = run_checks(
            [c for c in checks if c.name in chosen], BUILD / "logs", arguments.logs.resolve()
        )
    where = {"cuda": "a GPU", "cpu": "the CPU", "stand-in": "the stand-in, which is no GPU"}
    print(f"\n{failures} failed on {where[arguments.device]}. The logs are in {arguments.logs}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

"""Side-by-side timings that `headwise bench` cannot make. Run with scripts/python."""

import argparse
import functools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import baseline
import headwise
import interleaved_runs
import runtimes
import torch

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = ROOT / "build/bin/headwise"
CHARACTERS = [chr(48 + i) for i in range(65)]  # as many as Tiny Shakespeare has
SPIN = 0.1  # seconds, after which a pool's idle threads have stopped spinning


def medians_in_turn(contenders: list[Callable[[], float]], rounds: int) -> list[float]:
    times = [[contender() for contender in contenders] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def timer(
    heads: int, length: int, backward: bool, threads: int = 2, window: int | None = None
) -> Callable[[], float]:
    inputs = [x.transpose(1, 2) for x in torch.randn(3, 1, length, heads, 64)]

    def run() -> float:
        torch.set_num_threads(threads)
        q, k, v = (x.requires_grad_(backward) for x in inputs)
        start = time.perf_counter()
        output = headwise.attention(q, k, v, causal=True, window=window)
        if backward:
            torch.autograd.grad(output, (q, k, v), output)
        return time.perf_counter() - start

    return run


def at_once(calls: list[Callable[[], float]], pool: ThreadPoolExecutor) -> Callable[[], float]:
    return lambda: max(pool.map(lambda call: call(), calls))


def scaling() -> None:
    """Two threads against one, and ten times the length against once."""
    for backward in (False, True):
        label = "both" if backward else "forward"
        for heads in (4, 1):
            # Two separate calls share nothing, so they show what a second core can give here.
            alone, beside, shared = (timer(heads, 4096, backward, n) for n in (1, 1, 2))
            with ThreadPoolExecutor(2) as pool:
                contenders = [alone, shared, at_once([alone, beside], pool)]
                one, two, apart = medians_in_turn(contenders, 100 // heads)
            print(
                f"{label}, {heads} heads, two threads: {one / two:.2f}x as fast; "
                f"two separate calls: {2 * one / apart:.2f}x"
            )
        for length, window in ((3277, 256), (1200, None)):
            pair = [timer(4, n, backward, window=window) for n in (length, 10 * length)]
            short, long = medians_in_turn(pair, 7)
            print(f"{label}, window {window}, ten times {length}: {long / short:.1f}x the time")


def stepper(attend: baseline.Attend, context: int = 64, batch: int = 12) -> Callable[[], float]:
    """Times the baseline's next char-small step, on random tokens."""
    torch.manual_seed(0)
    model = baseline.Transformer(baseline.ModelOptions(context=context), len(CHARACTERS), attend)

    def next_batch() -> baseline.Batch:
        tokens = torch.randint(len(CHARACTERS), (batch, context + 1))
        return tokens[:, :-1], tokens[:, 1:]

    steps = baseline.train(model, baseline.TrainOptions(steps=100_000), next_batch)
    return lambda: timeit.timeit(lambda: next(steps), number=1)


def report(unit: str, ours: float, theirs: float) -> None:
    print(f"ms a {unit}: {1000 * ours:.1f}, against {1000 * theirs:.1f}: {theirs / ours:.2f}x")


def against_baseline(flags: list[str]) -> tuple[float, float, dict[str, Any]]:
    """The mean step of a run and of the baseline's char-small, and the run's last metrics."""
    step = stepper(torch.nn.functional.scaled_dot_product_attention)
    theirs: list[float] = []

    def take_turn() -> None:
        theirs.extend([step() for _ in range(8)][1:])
        time.sleep(SPIN)

    ((ours, metrics),) = interleaved_runs.in_turns([[str(PROGRAM), "train", *flags]], take_turn)
    return ours, statistics.mean(theirs), metrics


def training(text: Path | None) -> None:
    """A char-small step, and whole runs of char-fast, against the baseline's char-small."""
    if text is None:
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
            print(*random.choices(CHARACTERS, k=50_000), sep="", end="", file=file, flush=True)
            return training(Path(file.name))
    ours, theirs, _ = against_baseline(["char-small", "--text", str(text), "--steps", "300"])
    report("step", ours, theirs)
    their_steps = json.loads((ROOT / "models/char-small.json").read_bytes())["train"]["steps"]
    for seed in "123":
        ours, theirs, last = against_baseline(["char-fast", "--text", str(text), "--seed", seed])
        report(
            f"run to a loss of {last['val_loss']:.3f}", last["step"] * ours, their_steps * theirs
        )


def builds(other: Path) -> None:
    """A step of reverse against that of another build of the program."""
    commands = [
        [str(program), "train", "reverse", "--steps", "800"] for program in (PROGRAM, other)
    ]
    (ours, _), (theirs, _) = interleaved_runs.in_turns(commands)
    report("step", ours, theirs)


def busy() -> None:
    """Whole runs of reverse beside a busy process, with one thread against the default."""

    def seconds(*flags: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            command = [str(PROGRAM), "train", "reverse", "--device", "cpu", "--out", folder, *flags]
            subprocess.run(command, capture_output=True, check=True)
            return float(interleaved_runs.metrics_of(Path(folder))[-1]["seconds"])

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            one, default = medians_in_turn([lambda: seconds("--threads", "1"), seconds], 5)
        finally:
            neighbour.kill()
    report("run with one thread", one, default)


def burst(run: runtimes.Run) -> float:
    """The median of some calls in a row, since each runtime's own threads must first wake."""
    time.sleep(SPIN)
    times: list[float] = []
    while sum(times) < 0.1 or len(times) < 3:
        times.append(timeit.timeit(run, number=1))
    return statistics.median(times[1:])


@torch.no_grad()
def forward(names: list[str] | None) -> None:
    """The forward pass against PyTorch, ONNX Runtime, OpenVINO and compiled FlexAttention."""
    for name in names or runtimes.ROWS:
        row = runtimes.ROWS[name]
        contenders = {"headwise": runtimes.with_headwise(row)}
        contenders |= {peer: run for peer, make in runtimes.PEERS.items() if (run := make(row))}
        exact = runtimes.with_pytorch(row, torch.float64)()
        for contender, run in contenders.items():
            if not (run() - exact).abs().max() < 1e-4:
                raise SystemExit(f"{contender} disagrees with float64 on {name}")
        ours, *theirs = medians_in_turn(
            [functools.partial(burst, x) for x in contenders.values()], 7
        )
        ratios = zip(list(contenders)[1:], theirs, strict=True)
        print(
            f"{name}: {1000 * ours:.3g} ms", *(f"{x} {t / ours:.2f}x" for x, t in ratios), sep="; "
        )


def median_step(launcher: list[str], copies: int, batch: int) -> float:
    """The slowest of some simultaneous runs of char-small, each with one thread."""
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text("".join(random.choices(CHARACTERS, k=10_000)))
        flags = ["--text", str(text), "--steps", "60", "--set", f"batch={batch}", "--device", "cpu"]
        command = [*launcher, str(PROGRAM), "train", "char-small", *flags, "--threads", "1"]
        outs = [Path(folder, str(copy)) for copy in range(copies)]
        runs = [subprocess.Popen([*command, "--out", out], stdout=subprocess.PIPE) for out in outs]
        medians: list[float] = []
        for run, out in zip(runs, outs, strict=True):
            if run.wait() != 0:
                raise SystemExit("headwise train failed")
            medians.append(
                statistics.median(interleaved_runs.step_times(interleaved_runs.metrics_of(out)))
            )
    return max(medians)


def ranks() -> None:
    """A char-small step on two processes against one, and on two halves that exchange nothing."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    forms: list[tuple[list[str], int, int]] = [([], 1, 12), (torchrun, 1, 12), ([], 2, 6)]
    one, two, apart = medians_in_turn([functools.partial(median_step, *x) for x in forms], 5)
    report("step on two ranks", two, one)
    report("half step, side by side", apart, one)


def drop_in() -> None:
    """The baseline's char-small step with headwise's attention and with PyTorch's, in turn."""
    forms = headwise.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
    for context, batch in ((64, 12), (768, 1)):
        ours, theirs = medians_in_turn([stepper(form, context, batch) for form in forms], 200)
        report(f"step of {batch} x {context} tokens", ours, theirs)


def decoding(folder: Path) -> None:
    """Greedy decoding against transformers, each timed from its first new token to its last."""
    import transformers

    prompt, count = "The history of the town begins with", 100
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))  # type: ignore[no-untyped-call]
    inputs = tokens(prompt, return_tensors="pt").input_ids

    def theirs() -> float:
        times = []
        for new_tokens in (1, count):
            start = time.perf_counter()
            output = model.generate(inputs, max_new_tokens=new_tokens, do_sample=False)
            times.append(time.perf_counter() - start)
        if output.numel() != inputs.numel() + count:
            raise SystemExit("the model ended its text early")
        return times[1] - times[0]

    def ours() -> float:
        flags = [
            "--prompt",
            prompt,
            "--tokens",
            str(count),
            "--temperature",
            "0",
            "--device",
            "cpu",
        ]
        with subprocess.Popen([PROGRAM, "generate", folder, *flags], stdout=subprocess.PIPE) as run:
            assert run.stdout is not None
            run.stdout.read(len(prompt) + 1)
            start = end = time.perf_counter()
            while run.stdout.read(1):
                end = time.perf_counter()
            return end - start

    our_time, their_time = medians_in_turn([ours, theirs], 3)
    report("token", our_time / (count - 1), their_time / (count - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, function: Callable[..., None]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=function.__doc__)
        command.set_defaults(function=function)
        return command

    add("forward", forward).add_argument("--row", dest="names", nargs="+", choices=runtimes.ROWS)
    add("scaling", scaling)
    add("training", training).add_argument("--text", type=Path, help="by default, random letters")
    add("builds", builds).add_argument("other", type=Path)
    add("busy", busy)
    add("ranks", ranks)
    add("drop-in", drop_in)
    add("decode", decoding).add_argument("folder", type=Path)
    arguments = vars(parser.parse_args())
    arguments.pop("function")(**arguments)


if __name__ == "__main__":
    main()

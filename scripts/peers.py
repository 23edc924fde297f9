"""Side-by-side timings that `headwise bench` cannot make. Run with scripts/python."""

import argparse
import functools
import itertools
import json
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import baseline
import headwise
import torch

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = ROOT / "build/bin/headwise"
CHARACTERS = [chr(48 + i) for i in range(65)]  # as many as Tiny Shakespeare has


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


def steps_in_turn(recipe: str, steps: int) -> tuple[float, float]:
    """The median step of a recipe and of the baseline, which take the machine in short turns."""
    step = stepper(torch.nn.functional.scaled_dot_product_attention)
    theirs: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text("".join(random.choices(CHARACTERS, k=50_000)))
        flags = ["--text", str(text), "--out", folder, "--steps", str(steps), "--device", "cpu"]
        command = [str(PROGRAM), "train", recipe, *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                time.sleep(0.5)
                run.send_signal(signal.SIGSTOP)  # the median leaves out the step that this cuts
                try:
                    theirs += [step() for _ in range(10)][1:]
                finally:
                    run.send_signal(signal.SIGCONT)
        if run.returncode != 0:
            raise SystemExit("headwise train failed")
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    ours = [b - a for a, b in itertools.pairwise(json.loads(line)["seconds"] for line in lines)]
    return statistics.median(ours), statistics.median(theirs)


def training() -> None:
    """A char-small step, and all of char-fast's steps, against the baseline's char-small."""
    report("step", *steps_in_turn("char-small", 400))
    fast, small = (
        json.loads((ROOT / f"models/{name}.json").read_bytes())["train"]["steps"]
        for name in ("char-fast", "char-small")
    )
    ours, theirs = steps_in_turn("char-fast", fast)
    report("run", fast * ours, small * theirs)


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
            lines = (out / "metrics.jsonl").read_text().splitlines()
            times = itertools.pairwise(json.loads(line)["seconds"] for line in lines)
            medians.append(statistics.median(b - a for a, b in times))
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
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("scaling", help=scaling.__doc__)
    commands.add_parser("training", help=training.__doc__)
    commands.add_parser("ranks", help=ranks.__doc__)
    commands.add_parser("drop-in", help=drop_in.__doc__)
    commands.add_parser("decode", help=decoding.__doc__).add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "scaling":
        scaling()
    elif arguments.command == "training":
        training()
    elif arguments.command == "ranks":
        ranks()
    elif arguments.command == "drop-in":
        drop_in()
    else:
        decoding(arguments.folder)


if __name__ == "__main__":
    main()

"""Side-by-side timings that `headwise bench` cannot make. Run with scripts/python."""

import argparse
import statistics
import subprocess
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import baseline
import headwise
import torch

PROGRAM = Path(__file__).resolve().parents[1] / "build/bin/headwise"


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


def scaling() -> None:
    """Two threads against one, and ten times the length against once."""
    for backward in (False, True):
        label = "both" if backward else "forward"
        for heads in (4, 1):
            pair = [timer(heads, 4096, backward, threads) for threads in (1, 2)]
            one, two = medians_in_turn(pair, 100 // heads)
            print(f"{label}, {heads} heads, two threads: {one / two:.2f}x as fast")
        for length, window in ((3277, 256), (1200, None)):
            pair = [timer(4, n, backward, window=window) for n in (length, 10 * length)]
            short, long = medians_in_turn(pair, 7)
            print(f"{label}, window {window}, ten times {length}: {long / short:.1f}x the time")


def drop_in() -> None:
    """The baseline's char-small step with PyTorch's attention and with headwise's, in turn."""
    tokens = torch.randint(65, (12, 65))
    rounds = 200

    def stepper(attend: baseline.Attend) -> Callable[[], float]:
        torch.manual_seed(0)
        model = baseline.Transformer(baseline.ModelOptions(), 65, attend)
        options = baseline.TrainOptions(steps=rounds + 1)
        steps = baseline.train(model, options, lambda: (tokens[:, :-1], tokens[:, 1:]))
        return lambda: timeit.timeit(lambda: next(steps), number=1)

    pytorch = stepper(torch.nn.functional.scaled_dot_product_attention)
    theirs, ours = medians_in_turn(
        [pytorch, stepper(headwise.scaled_dot_product_attention)], rounds
    )
    print(f"ms a step: {1000 * ours:.1f}, against {1000 * theirs:.1f}: {theirs / ours:.2f}x")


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
    our_ms, their_ms = (1000 * each / (count - 1) for each in (our_time, their_time))
    print(f"ms a token: {our_ms:.1f}, against {their_ms:.1f}: {their_ms / our_ms:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("scaling", help=scaling.__doc__)
    commands.add_parser("drop-in", help=drop_in.__doc__)
    commands.add_parser("decode", help=decoding.__doc__).add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "scaling":
        scaling()
    elif arguments.command == "drop-in":
        drop_in()
    else:
        decoding(arguments.folder)


if __name__ == "__main__":
    main()

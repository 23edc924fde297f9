"""The Python package under transforms, and in others' models. Run with scripts/python."""

import argparse
import functools
import itertools
import multiprocessing
import re
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import headwise
import torch
from peers import medians_in_turn
from torch import Tensor

Work = Callable[[], object]


def median_seconds(contenders: list[Work], rounds: int) -> list[float]:
    timers = [functools.partial(timeit.timeit, work, number=1) for work in contenders]
    return medians_in_turn(list(timers), rounds)


def _rise_in_peak(prepare: Callable[[], Work]) -> float:
    def megabytes(field: str) -> float:
        status = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6

    work = prepare()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - before


def peak_megabytes(prepare: Callable[[], Work]) -> float:
    """The rise in resident memory during the work, in a process where none has been freed yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_rise_in_peak, prepare).result()


def compiled() -> None:
    """Forward plus backward on the gpt2 row of `headwise bench`, compiled and eager."""
    inputs = [x.transpose(1, 2).requires_grad_() for x in torch.randn(3, 1, 1024, 12, 64)]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return headwise.attention(q, k, v, causal=True)

    def both_passes(function: Callable[..., Tensor]) -> None:
        output = function(*inputs)
        torch.autograd.grad(output, inputs, output)

    forms = (torch.compile(attend, fullgraph=True), attend)
    ours, eager = median_seconds([functools.partial(both_passes, form) for form in forms], 100)
    print(
        f"compiled {1000 * ours:.1f} ms, eager {1000 * eager:.1f}: {ours / eager:.3f} of the time"
    )


def prepare_tangent(length: int, attend: Callable[..., Tensor] = headwise.attention) -> Work:
    inputs, tangents = (tuple(torch.randn(1, 4, length, 64) for _ in "qkv") for _ in range(2))
    small = tuple(x[:, :, :8].clone() for x in inputs)
    torch.func.jvp(attend, small, small)  # which imports much of PyTorch
    return lambda: torch.func.jvp(attend, inputs, tangents)


def math_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def tangent() -> None:
    """`jvp` beside PyTorch's math backend, its only one with a forward mode, and then at length."""
    forms = [
        functools.partial(prepare_tangent, 4096, f) for f in (headwise.attention, math_attention)
    ]
    seconds = median_seconds([prepare() for prepare in forms], 3)
    for name, prepare, time in zip(("headwise", "math"), forms, seconds, strict=True):
        print(f"4,096 tokens, {name}: {time:.2f} s, {peak_megabytes(prepare):.0f} MB")
    peak = peak_megabytes(functools.partial(prepare_tangent, 16384))
    print(f"16,384 tokens, headwise: {peak:.0f} MB, the two results included")


def prepare_windowed_step(implementation: str) -> Work:
    """A training step of a small Mistral, at 4,096 tokens with a window of 256."""
    import transformers

    headwise.register_with_transformers()
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4}
    sizes.update(num_attention_heads=4, num_key_value_heads=2, sliding_window=256, vocab_size=1024)
    config = transformers.AutoConfig.for_model("mistral", **sizes)
    make: Any = transformers.AutoModelForCausalLM.from_config
    model = make(config, attn_implementation=implementation).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(config.vocab_size, (1, 4096))

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def prepare_embedding(implementation: str, training: bool) -> Work:
    """all-MiniLM-L6-v2 on 32 sequences of 16 to 256 tokens, padded to 256."""
    import transformers

    headwise.register_with_transformers()
    torch.manual_seed(0)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, attn_implementation=implementation)
    optimizer = torch.optim.AdamW(model.train(training).parameters(), 1e-5, fused=True)
    tokens = torch.randint(1000, model.config.vocab_size, (32, 256))
    real = torch.arange(256) < torch.linspace(16, 256, 32)[:, None]

    def run() -> None:
        with torch.set_grad_enabled(training):
            states = model(tokens, attention_mask=real).last_hidden_state
        if training:
            states[real].square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    return run


def in_transformers() -> None:
    """Two models with attn_implementation="headwise" and with "sdpa"."""
    cases: dict[str, Callable[[str], Work]] = {
        "windowed Mistral, training step": prepare_windowed_step,
        "all-MiniLM-L6-v2, training step": functools.partial(prepare_embedding, training=True),
        "all-MiniLM-L6-v2, inference": functools.partial(prepare_embedding, training=False),
    }
    for name, prepare in cases.items():
        forms = [functools.partial(prepare, each) for each in ("headwise", "sdpa")]
        memory = [peak_megabytes(form) for form in forms]
        ours, theirs = median_seconds([form() for form in forms], 5)
        print(
            f"{name}: {ours:.2f} s against {theirs:.2f}, {theirs / ours:.2f}x; "
            f"{memory[0]:.0f} MB against {memory[1]:.0f}"
        )


def prepare_layers_step(dropout: float, length: int, converted: bool) -> Work:
    """A training step of `nn.Transformer`, with padded sources and causal targets."""
    torch.manual_seed(0)
    model = torch.nn.Transformer(256, 4, 2, 2, 1024, dropout, batch_first=True)
    model = headwise.nn.convert(model) if converted else model
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    source, target = torch.randn(2, 2048 // length, length, 256)
    padding = torch.arange(length) >= torch.linspace(length / 2, length, len(source))[:, None]
    masks: dict[str, Any] = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks.update(tgt_mask=model.generate_square_subsequent_mask(length), tgt_is_causal=True)

    def step() -> None:
        model(source, target, **masks).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def in_pytorchs_layers() -> None:
    """`nn.Transformer` with headwise.nn.MultiheadAttention and with its own."""
    for dropout, length in itertools.product((0.0, 0.1), (32, 128, 256, 512, 1024)):
        steps = [prepare_layers_step(dropout, length, converted) for converted in (True, False)]
        ours, theirs = median_seconds(steps, 7)
        print(
            f"dropout {dropout}, {length} tokens: {1000 * ours:.0f} ms against "
            f"{1000 * theirs:.0f}, {theirs / ours:.2f}x"
        )


def main() -> None:
    commands = {"compiled": compiled, "tangent": tangent, "transformers": in_transformers}
    commands["layers"] = in_pytorchs_layers
    parser = argparse.ArgumentParser(description=__doc__)
    choices = parser.add_subparsers(dest="command", required=True)
    for name, command in commands.items():
        choices.add_parser(name, help=command.__doc__)
    commands[parser.parse_args().command]()


if __name__ == "__main__":
    main()

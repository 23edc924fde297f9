"""Times headwise's two GPU backends beside LibTorch's kernels and compiled FlexAttention."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import headwise
import shapes
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
WINDOW, SEGMENT, PREFIX, SOFTCAP, DROPOUT = 256, 256, 500, 30.0, 0.125


@dataclass
class Row:
    shape: tuple[int, int, int, int]  # B, H, L, D
    causal: bool = True
    option: str | None = None


ROWS = {
    name: Row((x["batch"], x["heads"], x["queries"], x["width"]), x["causal"], x.get("option"))
    for name, x in shapes.suite("gpu").items()
}


class Problem:
    """One row's inputs, and each contender's form of its option."""

    def __init__(self, row: Row, device: str) -> None:
        self.row, self.device = row, device
        batch, heads, length, width = row.shape

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, device=device, dtype=torch.bfloat16)

        *self.inputs, self.grad_out = (
            random(batch, length, heads, width).transpose(1, 2) for _ in range(4)
        )
        positions = torch.arange(length, device=device)
        self.lengths = length * torch.arange(1, batch + 1, device=device) // batch
        self.slopes = 2 ** (-8 * torch.arange(1, heads + 1, device=device) / heads)
        self.bias = random(1, heads, length, length).requires_grad_()
        self.trainables = [x.requires_grad_() for x in self.inputs]
        self.trainables += [self.bias] if row.option == "bias" else []
        self.options: dict[str | None, dict[str, Any]] = {
            None: {},
            "dropout": {"dropout": DROPOUT},
            "window": {"window": WINDOW},
            "packed": {"segments": (positions // SEGMENT).repeat(batch, 1)},
            "padded": {"key_mask": positions < self.lengths[:, None]},
            "ranges": {"key_ranges": headwise.prefix_lm_ranges(length, PREFIX).to(device)},
            "alibi": {"alibi": self.slopes},
            "softcap": {"softcap": SOFTCAP},
            "bias": {"bias": self.bias},
        }

    def ours(self, backend: str) -> Attend:
        options = {"causal": self.row.causal, "backend": backend, **self.options[self.row.option]}
        return lambda q, k, v: headwise.attention(q, k, v, **options)

    def libtorch(self, backend: SDPBackend) -> Attend:
        dropout = DROPOUT if self.row.option == "dropout" else 0.0

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            with sdpa_kernel(backend):
                return scaled_dot_product_attention(q, k, v, None, dropout, self.row.causal)

        return attend

    def sees(self) -> Callable[..., Tensor] | None:
        """Whether query i sees key j, in sequence b and head h."""
        lengths = self.lengths
        masks: dict[str | None, Callable[..., Tensor]] = {
            "window": lambda b, h, i, j: (j <= i) & (i - j < WINDOW),
            "packed": lambda b, h, i, j: (j <= i) & (i // SEGMENT == j // SEGMENT),
            "padded": lambda b, h, i, j: j < lengths[b],
            "ranges": lambda b, h, i, j: (j <= i) | (j < PREFIX),
        }
        return masks.get(self.row.option, (lambda b, h, i, j: j <= i) if self.row.causal else None)

    def masked_libtorch(self) -> Attend:
        """With the kernel that it chooses, and a mask that is built beforehand."""
        batch, _, length, _ = self.row.shape
        mask, j = self.bias, torch.arange(length, device=self.device)
        if sees := self.sees():
            b, i = torch.arange(batch, device=self.device).view(-1, 1, 1, 1), j.view(1, 1, -1, 1)
            terms = -self.slopes.view(-1, 1, 1) * (i - j) if self.row.option == "alibi" else 0.0
            mask = torch.where(sees(b, None, i, j), terms, -torch.inf).bfloat16()
        return lambda q, k, v: scaled_dot_product_attention(q, k, v, mask)

    def flex(self) -> Attend:
        """Its block mask is built beforehand."""
        batch, _, length, _ = self.row.shape
        slopes, bias, mask = self.slopes, self.bias, self.sees()
        scores: dict[str | None, Callable[..., Tensor]] = {
            "alibi": lambda score, b, h, i, j: score - slopes[h] * (i - j),
            "softcap": lambda score, b, h, i, j: SOFTCAP * torch.tanh(score / SOFTCAP),
            "bias": lambda score, b, h, i, j: score + bias[0, h, i, j],
        }
        blocks = create_block_mask(mask, batch, None, length, length, self.device) if mask else None
        torch.compiler.reset()
        compiled: Callable[..., Tensor] = torch.compile(flex_attention, dynamic=False)
        return lambda q, k, v: compiled(q, k, v, scores.get(self.row.option), blocks)

    def contenders(self) -> dict[str, Callable[[], Attend]]:
        """What makes each of those that have the row's option."""
        found: dict[str, Callable[[], Attend]] = {
            backend: partial(self.ours, backend) for backend in ("flash", "torch")
        }
        if self.row.option in (None, "dropout"):
            found["FlashAttention"] = partial(self.libtorch, SDPBackend.FLASH_ATTENTION)
            found["cuDNN"] = partial(self.libtorch, SDPBackend.CUDNN_ATTENTION)
        elif self.row.option != "softcap":
            found["LibTorch"] = self.masked_libtorch
        if self.row.option != "dropout":
            found["FlexAttention"] = self.flex
        return found

    def both_passes(self, attend: Attend) -> list[Tensor]:
        out = attend(*self.inputs)
        return [out.detach(), *torch.autograd.grad(out, self.trainables, self.grad_out)]

    def exact(self) -> list[Tensor]:
        """Both passes of the reference in float32, for one sequence at a time to save memory."""
        wide = [x.detach().float().requires_grad_() for x in self.trainables]
        outputs = []
        for b in range(len(self.grad_out)):
            options = self.options[self.row.option].copy()
            for name in options.keys() & {"segments", "key_mask"}:
                options[name] = options[name][b, None]
            if "bias" in options:
                options["bias"] = wide[3]
            q, k, v = (x[b, None] for x in wide[:3])
            out = headwise.attention(
                q, k, v, causal=self.row.causal, backend="reference", **options
            )
            torch.autograd.backward(out, self.grad_out[b, None].float())
            outputs.append(out.detach())
        return [torch.cat(outputs), *(x.grad for x in wide if x.grad is not None)]


def check(problem: Problem, attend: Attend, exact: list[Tensor]) -> None:
    """With dropout, each contender draws its own pattern, so only the sizes can be compared."""
    for actual, expected in zip(problem.both_passes(attend), exact, strict=True):
        if problem.row.option == "dropout":
            actual, expected = actual.float().norm(), expected.norm()
        error = float((actual.float() - expected).norm() / expected.norm())
        if not error < 0.02:
            raise ValueError(f"it differs from the reference by {error}")


def milliseconds(work: Callable[[], object]) -> float:
    """The median of five replays of a graph of ten calls, which leaves the host's time out."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            work()
    samples = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        samples.append(100 * (time.perf_counter() - start))
    return round(statistics.median(samples), 3)


def report(row: Row, device: str, timed: bool) -> dict[str, dict[str, float | str]]:
    """Each contender's times, or how it failed."""
    problem = Problem(row, device)
    exact = problem.exact()
    results: dict[str, dict[str, float | str]] = {}
    for name, make in problem.contenders().items():
        result = results[name] = {}
        try:
            check(problem, attend := make(), exact)
            if timed:
                result["forward"] = milliseconds(partial(attend, *problem.inputs))
                result["both"] = milliseconds(partial(problem.both_passes, attend))
        except Exception as error:
            result["failed"] = repr(error)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=list(ROWS))
    parser.add_argument("--untimed", action="store_true", help="only compiles and compares them")
    arguments = parser.parse_args()
    failures = 0
    for name in arguments.rows:
        results = report(ROWS[name], "cuda", timed=not arguments.untimed)
        failures += any("failed" in result for result in results.values())
        print(json.dumps({"row": name, **results}), flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

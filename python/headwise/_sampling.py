"""Writing with a model, by the rules of `headwise generate`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from headwise._cache import KeyValueCache
from headwise._description import Options
from headwise._operators import operators

Draw = Callable[[Tensor], Tensor]  # logits [B,V] -> tokens [B,1]


def sampler(temperature: float, top_k: int, top_p: float, seed: int | None) -> Draw:
    generator = None if seed is None else torch.Generator().manual_seed(seed)

    def draw(logits: Tensor) -> Tensor:
        rows = [operators._sampling_probabilities(row, temperature, top_k, top_p) for row in logits]
        chances = torch.stack(rows)
        if temperature == 0:
            return chances.argmax(1, keepdim=True).to(logits.device)
        return torch.multinomial(chances, 1, generator=generator).to(logits.device)

    return draw


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def written(
    model: nn.Module,
    o: Options,
    prompt: Tensor,
    count: int,
    draw: Draw,
    ends: list[int],
    make_cache: Callable[[int, int], KeyValueCache] | None,
) -> Tensor:
    """[B,N], for N up to `count`. A row that ends before the others repeats its end token."""
    if count < 0 or prompt.dim() != 2 or prompt.numel() == 0:
        raise ValueError(
            f"the prompt must be [B,L] with a token, and the count 0 or more, but they are "
            f"{list(prompt.shape)} and {count}"
        )
    answers = o.task == "pairs"
    count = min(count, o.context - 1 if answers else 1) if o.is_of_table else count
    seen = torch.zeros_like(prompt[:, :1]) if answers else prompt
    seen = seen if o.is_of_table else seen[:, -o.context :]
    new, end_tokens = prompt[:, :0], prompt.new_tensor(ends)
    cache = make_cache(*seen.shape) if make_cache else None
    with _evaluating(model):
        for _ in range(count):
            ended = torch.isin(new[:, -1:], end_tokens).any(1, keepdim=True)
            if ended.all():
                break
            if seen.shape[1] > o.context and not o.is_of_table:
                seen = seen[:, -((o.context + 1) // 2) :]
                if cache:
                    cache.clear()
            if cache:
                logits = model(seen[:, cache.length() :], cache=cache)
            else:
                logits = model(prompt, answer=seen) if answers else model(seen)
            token = torch.where(ended, seen[:, -1:], draw(logits[:, -1]))
            seen, new = torch.cat([seen, token], 1), torch.cat([new, token], 1)
    return new

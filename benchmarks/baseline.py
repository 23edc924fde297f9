#!/usr/bin/env python3
"""headwise's transformer and training step in eager PyTorch.

The tests hold headwise to this model, and it is the peer for training speed:

    scripts/python benchmarks/baseline.py models/char-small.json --text tinyshakespeare.txt
"""

import argparse
import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]
Attend = Callable[..., Tensor]

# The fields of a recipe that this model lacks, with the one value that each may have.
NOT_MODELLED = {
    "head_width": 0,
    "qk_gain": False,
    "qkv_bias": False,
    "rotary_width": 0,
    "rotary_stretch": 1,
    "rotary_context": 8192,
    "rotary_few_turns": 1,
    "rotary_many_turns": 4,
}


@dataclass
class ModelOptions:
    context: int = 64
    layers: int = 4
    heads: int = 4
    kv_heads: int = 0
    width: int = 128
    mlp_width: int = 0
    window: int = 0
    causal: bool = True
    positions: str = "learned"
    rotary_pairing: str = "adjacent"
    rotary_base: float = 10000
    norm: str = "layer"
    norm_epsilon: float = 1e-5
    mlp: str = "gelu"
    attention: str = "fused"  # both forms compute the same
    scaled: bool = True
    qk_norm: bool = False
    bias: bool = False
    tied: bool = True
    dropout: float = 0
    init_std: float = 0.02
    embedding_std: float = 0.02
    zero_init: bool = False


@dataclass
class TrainOptions:
    steps: int = 2000
    batch: int = 12
    accumulation: int = 1
    seed: int = 1
    optimizer: str = "adamw"
    learning_rate: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.99
    muon_rate: float = 0.02
    muon_momentum: float = 0.95
    weight_decay: float = 0.1
    clip: float = 1
    warmup: int = 100
    decay: str = "cosine"
    decay_share: float = 1
    final_share: float = 0.1

    def schedule(self, done: int) -> float:
        if done < self.warmup:
            return (done + 1) / self.warmup
        length = max(self.decay_share * (self.steps - self.warmup), 1)
        gone = max(0, 1 - (self.steps - done) / length)
        height = {"cosine": (1 + math.cos(math.pi * gone)) / 2, "linear": 1 - gone, "none": 1}
        return self.final_share + (1 - self.final_share) * height[self.decay]


def options_of(recipe: dict[str, Any]) -> tuple[ModelOptions, TrainOptions]:
    train = {key: value for key, value in recipe["train"].items() if not key.startswith("eval_")}
    model = dict(item for item in recipe["model"].items() if item not in NOT_MODELLED.items())
    return ModelOptions(**model), TrainOptions(**train)


def packed(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """headwise's state dict, with each layer's W_q, W_k and W_v stacked as they are here."""
    result = {}
    for name, tensor in state.items():
        if ".W_q." in name:
            parts = [state[name.replace("W_q", each)] for each in ("W_q", "W_k", "W_v")]
            result[name.replace("attention.W_q", "qkv")] = torch.cat(parts)
        elif ".W_k." not in name and ".W_v." not in name:
            result[name.replace("attention.W_o", "out")] = tensor
    return result


def make_norm(options: ModelOptions) -> nn.Module:
    if options.norm == "layer":
        return nn.LayerNorm(options.width, options.norm_epsilon, bias=options.bias)
    return nn.RMSNorm(options.width, eps=options.norm_epsilon)


def angles(length: int, width: int, device: torch.device, base: float = 10000) -> Tensor:
    frequencies = base ** (-torch.arange(0, width, 2, device=device) / width)
    return torch.arange(length, device=device)[:, None] * frequencies


def rotate(x: Tensor, options: ModelOptions) -> Tensor:
    angle = angles(x.shape[-2], x.shape[-1], x.device, options.rotary_base)
    adjacent = options.rotary_pairing == "adjacent"
    a, b = (x[..., 0::2], x[..., 1::2]) if adjacent else x.chunk(2, -1)
    turned = [a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()]
    return torch.stack(turned, -1 if adjacent else -2).flatten(-2).to(x.dtype)


def alibi_slopes(heads: int) -> list[float]:
    whole = 1 << (heads.bit_length() - 1)
    slopes = [2 ** (-8 * (head + 1) / whole) for head in range(whole)]
    return slopes if whole == heads else slopes + alibi_slopes(2 * whole)[::2][: heads - whole]


class Block(nn.Module):
    def __init__(self, options: ModelOptions, attend: Attend) -> None:
        super().__init__()
        self.options, self.attend = options, attend
        width, hidden = options.width, options.mlp_width or 4 * options.width
        kv_width = width // options.heads * (options.kv_heads or options.heads)
        self.widths = [width, kv_width, kv_width]
        self.attention_norm = make_norm(options)
        self.qkv = nn.Linear(width, sum(self.widths), options.bias)
        self.out = nn.Linear(width, width, options.bias)
        if options.mlp != "none":
            self.mlp_norm = make_norm(options)
            inner = 2 * hidden if options.mlp == "swiglu" else hidden
            self.mlp_in = nn.Linear(width, inner, options.bias)
            self.mlp_out = nn.Linear(hidden, width, options.bias)

    def attention(self, x: Tensor, mask: Tensor | None) -> Tensor:
        options = self.options
        head_width = options.width // options.heads
        parts = self.qkv(x).split(self.widths, -1)
        q, k, v = (part.unflatten(-1, (-1, head_width)).transpose(1, 2) for part in parts)
        if options.qk_norm:
            q, k = F.rms_norm(q, [head_width], eps=1e-6), F.rms_norm(k, [head_width], eps=1e-6)
        if options.positions == "rotary":
            q, k = rotate(q, options), rotate(k, options)
        heads = self.attend(
            q,
            k,
            v,
            attn_mask=mask,
            dropout_p=options.dropout if self.training else 0,
            is_causal=options.causal and mask is None,
            scale=None if options.scaled else 1,
            enable_gqa=k.shape[1] != q.shape[1],
        )
        output: Tensor = self.out(heads.transpose(1, 2).flatten(2))
        return output

    def mlp(self, x: Tensor) -> Tensor:
        hidden = self.mlp_in(x)
        if self.options.mlp == "swiglu":
            gate, value = hidden.chunk(2, -1)
            hidden = F.silu(gate) * value
        elif self.options.mlp == "squared-relu":
            hidden = hidden.relu().square()
        else:
            hidden = F.gelu(hidden, approximate="none" if self.options.mlp == "gelu" else "tanh")
        output: Tensor = self.mlp_out(hidden)
        return output

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        dropout = self.options.dropout
        x = x + F.dropout(self.attention(self.attention_norm(x), mask), dropout, self.training)
        if self.options.mlp != "none":
            x = x + F.dropout(self.mlp(self.mlp_norm(x)), dropout, self.training)
        return x


class Transformer(nn.Module):
    def __init__(
        self,
        options: ModelOptions,
        vocab_size: int,
        attend: Attend = F.scaled_dot_product_attention,
    ) -> None:
        super().__init__()
        self.options = options
        self.token_embedding = nn.Parameter(torch.empty(vocab_size, options.width))
        if options.positions == "learned":
            self.position_embedding = nn.Parameter(torch.empty(options.context, options.width))
        if not options.tied:
            self.head = nn.Parameter(torch.empty(vocab_size, options.width))
        self.blocks = nn.ModuleList(Block(options, attend) for _ in range(options.layers))
        self.final_norm = make_norm(options)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=self.deviation(name))
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def deviation(self, name: str) -> float:
        options = self.options
        residual = name.endswith("out.weight")
        if options.zero_init and (residual or name == "head"):
            return 0
        if residual:
            return options.init_std / math.sqrt(2 * options.layers)
        return options.embedding_std if name.endswith("embedding") else options.init_std

    def load_headwise(self, state: dict[str, Tensor]) -> None:
        self.load_state_dict(packed(state))

    def mask(self, length: int, device: torch.device) -> Tensor | None:
        options = self.options
        if not options.window and options.positions != "alibi":
            return None
        places = torch.arange(length, device=device)
        back = places[:, None] - places
        slopes = alibi_slopes(options.heads) if options.positions == "alibi" else [0.0]
        hidden = (back.abs() >= (options.window or length)) | ((back < 0) & options.causal)
        bias = -torch.tensor(slopes, device=device)[None, :, None, None] * back.abs()
        return bias.masked_fill(hidden, -math.inf)

    def forward(self, tokens: Tensor) -> Tensor:
        options, length = self.options, tokens.shape[1]
        x = F.embedding(tokens, self.token_embedding)
        if options.positions == "learned":
            x = x + self.position_embedding[:length]
        elif options.positions == "sinusoidal":
            angle = angles(length, options.width, x.device)
            waves = torch.stack([angle.sin(), angle.cos()], -1).flatten(1)[:, : options.width]
            x = x * math.sqrt(options.width) + waves
        x = F.dropout(x, options.dropout, self.training)
        mask = self.mask(length, x.device)
        for block in self.blocks:
            x = block(x, mask)
        return F.linear(self.final_norm(x), self.token_embedding if options.tied else self.head)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self(inputs).flatten(0, 1), targets.flatten())


def make_optimizers(model: Transformer, options: TrainOptions) -> list[torch.optim.Optimizer]:
    groups: dict[str, list[Tensor]] = {"muon": [], "matrices": [], "vectors": []}
    for name, parameter in model.named_parameters():
        hidden = options.optimizer == "muon" and name.startswith("blocks.")
        kind = "vectors" if parameter.dim() < 2 else "muon" if hidden else "matrices"
        groups[kind].append(parameter)
    undecayed: dict[str, Any] = {"params": groups["vectors"], "weight_decay": 0}
    adamw = torch.optim.AdamW(
        [{"params": groups["matrices"]}, undecayed],
        lr=options.learning_rate,
        betas=(options.beta1, options.beta2),
        weight_decay=options.weight_decay,
        fused=True,
    )
    if not groups["muon"]:
        return [adamw]
    rate, decay, momentum = options.muon_rate, options.weight_decay, options.muon_momentum
    return [adamw, torch.optim.Muon(groups["muon"], rate, decay, momentum)]


def train(
    model: Transformer,
    options: TrainOptions,
    next_batch: Callable[[], Batch],
    compiled: bool = False,
) -> Iterator[Tensor]:
    """Yields each step's loss. On a GPU it runs under bfloat16 autocast, as headwise does.

    If `compiled`, the loss and its gradients are compiled, and on a GPU replayed as CUDA graphs.
    """
    loss_of = torch.compile(model.loss, mode="reduce-overhead") if compiled else model.loss
    optimizers = make_optimizers(model, options)
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, options.schedule) for each in optimizers]
    device = model.token_embedding.device

    def steps() -> Iterator[Tensor]:
        for _ in range(options.steps):
            model.zero_grad()
            if compiled:
                torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
            total = torch.zeros((), device=device)
            for _ in range(options.accumulation):
                with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                    loss = loss_of(*next_batch()) / options.accumulation
                torch.autograd.backward(loss)
                total += loss.detach()
            if options.clip:
                nn.utils.clip_grad_norm_(model.parameters(), options.clip)
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                schedule.step()
            yield total

    return steps()  # the set-up above is done before the first step is asked for


@torch.no_grad()
def held_out_loss(model: Transformer, tokens: Tensor) -> float:
    model.eval()
    context = model.options.context
    pairs = zip(torch.split(tokens[:-1], context), torch.split(tokens[1:], context), strict=True)
    return sum(model.loss(x[None], y[None]).item() * len(y) for x, y in pairs) / (len(tokens) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a recipe on a text, in PyTorch.")
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--set", nargs="+", default=[], metavar="SECTION.KEY=JSON")
    parser.add_argument(
        "--drop-in", action="store_true", help="use headwise.scaled_dot_product_attention"
    )
    parser.add_argument("--compile", action="store_true", help="use torch.compile and CUDA graphs")
    arguments = parser.parse_args()
    recipe = json.loads(arguments.recipe.read_bytes())
    for setting in arguments.set:
        key, value = setting.split("=", 1)
        section, name = key.split(".")
        recipe[section][name] = json.loads(value)
    model_options, options = options_of(recipe)

    text = arguments.text.read_text(encoding="utf-8")
    numbers = {character: number for number, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([numbers[character] for character in text], device=arguments.device)
    split = int(len(tokens) * (1 - recipe["data"].get("held_out", 0.1)))
    span = torch.arange(model_options.context + 1, device=tokens.device)

    def next_batch() -> Batch:
        starts = torch.randint(split - len(span) + 1, (options.batch, 1), device=tokens.device)
        windows = tokens[starts + span]
        return windows[:, :-1], windows[:, 1:]

    attend: Attend = F.scaled_dot_product_attention
    if arguments.drop_in:
        import headwise

        attend = headwise.scaled_dot_product_attention
    torch.manual_seed(options.seed)
    torch.set_float32_matmul_precision("high" if tokens.is_cuda else "highest")
    model = Transformer(model_options, len(numbers), attend).to(tokens.device)

    steps = train(model, options, next_batch, arguments.compile)
    losses: list[Tensor] = []
    times = [time.perf_counter()]
    for half in (options.steps // 2, options.steps - options.steps // 2):
        losses += [next(steps) for _ in range(half)]
        if tokens.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter())
    report = {
        "seconds": times[2] - times[0],
        "step_ms": 1000 * (times[2] - times[1]) / half,  # over the second half, past any warm-up
        "first_losses": [loss.item() for loss in losses[:10]],
        "loss": losses[-1].item(),
        "val_loss": held_out_loss(model, tokens[split:]),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()

"""Between a model's modules and what its folder holds of them."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from headwise._description import Options
from headwise._layers import Transformer
from headwise._per_head import PerHeadMultiHeadAttention

_ACT_ONLY_IN_TRAINING = ("training", "dropout", "p")


def _stored_name(name: str, o: Options) -> str:
    """The C++ model's name for a weight."""
    if name.startswith("head."):
        heads = {"labels": name.replace("head", "classifier"), "pairs": "decoder.head"}
        return heads.get(o.task, "head")
    name = re.sub(r"_embedding\.weight$", "_embedding", name)
    return "encoder." + name if o.is_of_table and not name.startswith("decoder.") else name


def fill(model: Transformer, stored: dict[str, Tensor]) -> None:
    """Gives a model on the meta device its weights."""
    o = model.options
    own = {_stored_name(name, o): name for name, _ in model.named_parameters()}
    # The attention modules convert the names of another layout themselves.
    state = {own.get(name, name.removeprefix("encoder.")): x for name, x in stored.items()}
    is_tied = model.is_tied()
    state.setdefault("head.weight", model.head.weight)
    model.load_state_dict(state, assign=True)
    if is_tied:
        model.tie()


def stored_weights(model: Transformer) -> dict[str, Tensor]:
    state = model.state_dict()
    if model.is_tied():
        del state["head.weight"]
    return {_stored_name(name, model.options): x.cpu() for name, x in state.items()}


def edited_options(model: Transformer) -> Options:
    """With those edits of the modules that a recipe can express."""
    is_per_head = any(isinstance(x, PerHeadMultiHeadAttention) for x in model.modules())
    o = replace(model.options, layers=len(model.blocks), attention="fused")
    o = replace(o, attention="per-head", kv_heads=o.heads) if is_per_head else o
    return o if o.task == "labels" else replace(o, tied=model.is_tied())


def _settings(module: nn.Module) -> dict[str, Any]:
    return {"class": type(module).__name__, "forward": vars(module).get("forward")} | {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("_") and name not in _ACT_ONLY_IN_TRAINING
    }


def check_is_as_described(model: Transformer, described: Transformer) -> None:
    """A folder holds weights and a recipe, so any other edit would be lost."""
    found, expected = (dict(x.named_modules(remove_duplicate=False)) for x in (model, described))
    for name in [name for name in found | expected if name]:
        if name not in found or name not in expected:
            difference = "was added" if name in found else "was removed"
        else:
            has, needs = _settings(found[name]), _settings(expected[name])
            changed = [key for key in needs if has.get(key) != needs[key]]
            if not changed:
                continue
            key = changed[0]
            difference = f"has the {key} {has.get(key)!r}, and not {needs[key]!r}"
        raise ValueError(
            f"a model's folder cannot hold this edit: {name} {difference}. Merge any adapter into "
            "the weights, or use torch.save"
        )

"""Loads the C++ operators."""

import re
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headwise._batching import register_vmap_rules

_FOLDER = Path(__file__).parent


def _is_the_same_torch(built_for: str, installed: str) -> bool:
    """A release's builds differ only in their devices, but two nightlies can differ in anything."""
    release = built_for.partition("+")[0]
    if re.fullmatch(r"[\d.]+", release):
        return re.findall(r"\d+", installed)[:3] == release.split(".")[:3]
    return installed == built_for


def _load() -> None:
    built_for = (_FOLDER / "torch_version.txt").read_text().strip()
    if not _is_the_same_torch(built_for, str(torch.__version__)):
        raise ImportError(
            f"headwise was built for torch {built_for}, but torch {torch.__version__} is "
            "installed. Install that torch, or build headwise again for this one: "
            "pip install --force-reinstall --no-deps --no-cache-dir <headwise's source>"
        )
    torch.ops.load_library(str(_FOLDER / "liboperators.so"))  # type: ignore[no-untyped-call]
    register_vmap_rules()


_load()
operators = torch.ops.headwise
# Compiled code holds what these two made of a call, so its cache must tell builds apart.
_BUILD = "-".join(
    f"{zlib.crc32((_FOLDER / name).read_bytes()):x}" for name in ("liboperators.so", "_batching.py")
)


def attend(q: Tensor, k: Tensor, v: Tensor | None, **options: Any) -> Tensor:
    """The output, or without `v` the weights. An option that is None is unset."""
    given = {name: value for name, value in options.items() if value is not None}
    result: Tensor = operators.attention(q, k, v, **given, build=_BUILD)
    return result

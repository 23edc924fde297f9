"""Loads the C++ operators."""

import zlib
from pathlib import Path
from typing import Any

import torch
from _headwise_launcher import FOLDER, check_torch
from torch import Tensor

from headwise import _batching
from headwise._tools import register_with_tools

_LIBRARY = FOLDER / "liboperators.so"

check_torch(str(torch.__version__))
torch.ops.load_library(str(_LIBRARY))  # type: ignore[no-untyped-call]
_batching.register_vmap_rules()
register_with_tools()

operators = torch.ops.headwise
# Compiled code holds what these two made of a call, so its cache must tell builds apart.
_BUILD = "-".join(f"{zlib.crc32(f.read_bytes()):x}" for f in (_LIBRARY, Path(_batching.__file__)))


def attend(q: Tensor, k: Tensor, v: Tensor | None, **options: Any) -> Tensor:
    """The output, or without `v` the weights. An option that is None is unset."""
    given = {name: value for name, value in options.items() if value is not None}
    result: Tensor = operators.attention(q, k, v, **given, build=_BUILD)
    return result

"""The shapes that every benchmark takes. `headwise bench` is built with the same file."""

import json
from pathlib import Path
from typing import Any


def suite(name: str) -> dict[str, dict[str, Any]]:
    """Each row of the suite "bench" or "gpu", by its name."""
    rows = json.loads(Path(__file__).with_name("shapes.json").read_text())[name]
    return {row.pop("name"): {"causal": False} | row for row in rows}

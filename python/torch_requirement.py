"""A metadata plugin for scikit-build-core: the package requires the torch it is built against.

That is the one already in the environment being installed into, or else a pinned one.
"""

import subprocess
import sys
from collections.abc import Mapping
from typing import Any

PINNED = "2.14.1"


def _installed_version() -> str:
    # -I sees past the isolation that pip sets up for a build.
    code = "from importlib.metadata import version; print(version('torch'))"
    result = subprocess.run([sys.executable, "-I", "-c", code], capture_output=True, text=True)
    version = result.stdout.strip().partition("+")[0]
    return version if version and [int(n) for n in version.split(".")[:2]] >= [2, 11] else ""


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    return [] if _installed_version() else [f"torch=={PINNED}"]


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    return {"dependencies": [f"torch=={_installed_version() or PINNED}"]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}

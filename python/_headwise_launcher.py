"""Finds the package's compiled parts, and starts the program.

It stands outside the package so that the program starts without importing torch.
"""

import json
import os
import re
import runpy
import signal
import sys
from importlib import util
from pathlib import Path

FOLDER = Path(__file__).parent / "headwise"
BUILT: dict[str, str] = json.loads((FOLDER / "build.json").read_text())
_PROGRAM = FOLDER / "bin" / "headwise"
_REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir <headwise's source>"


def is_the_same_torch(built_for: str, installed: str) -> bool:
    """A release's builds differ only in their devices, but two nightlies can differ in anything."""
    release = built_for.partition("+")[0]
    if re.fullmatch(r"[\d.]+", release):
        return re.findall(r"\d+", installed)[:3] == release.split(".")[:3]
    return installed == built_for


def check_torch(installed: str) -> None:
    if not is_the_same_torch(BUILT["torch"], installed):
        raise ImportError(
            f"headwise was built for torch {BUILT['torch']}, but torch {installed} is installed. "
            f"Install that torch, or build headwise again for this one: {_REINSTALL}"
        )


def check_program() -> None:
    if not _PROGRAM.exists():
        raise ImportError(
            "headwise was built without ICU, which its program and headwise.load need. Install "
            "ICU's headers (libicu-dev in Debian and Ubuntu, libicu-devel in Fedora), and then "
            f"build headwise again: {_REINSTALL}"
        )


def _library_folders(torch: Path) -> list[Path]:
    """conda's torch links to its libraries, and a CUDA wheel keeps NVRTC's beside it."""
    builtins = torch.parent.glob("nvidia/*/lib/libnvrtc-builtins.so.*")
    return [library.resolve().parent for library in (torch / "lib/libc10.so", *builtins)]


def main() -> None:
    """Becomes the program, so that signals and the exit status are its own."""
    try:
        check_program()
        torch = util.find_spec("torch")
        if torch is None or torch.origin is None:
            raise ImportError(f"headwise needs torch {BUILT['torch']}, which is not installed")
        folder = Path(torch.origin).parent
        check_torch(runpy.run_path(str(folder / "version.py"))["__version__"])
    except ImportError as error:
        sys.exit(str(error))
    paths = [*map(str, _library_folders(folder)), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and so would the program
    os.execv(_PROGRAM, [str(_PROGRAM), *sys.argv[1:]])

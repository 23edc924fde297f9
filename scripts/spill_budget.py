#!/usr/bin/env python3
"""Runs nvcc, and fails if a kernel spills too much: spill_budget.py BYTES nvcc ARGUMENT..."""

import re
import subprocess
import sys

SPILL = re.compile(r".* in function '(\w+)', (\d+) bytes spill stores.*\n")


def main() -> int:
    budget, *command = sys.argv[1:]
    nvcc = subprocess.run([*command, "-Xptxas=--warn-on-spills"], stderr=subprocess.PIPE, text=True)
    print(SPILL.sub("", nvcc.stderr), end="", file=sys.stderr)
    spills = sorted((int(size), kernel) for kernel, size in SPILL.findall(nvcc.stderr))
    too_large = [(size, kernel) for size, kernel in spills if size > int(budget)]
    for size, kernel in too_large:
        print(f"{kernel} spills {size} bytes, but the budget is {budget}", file=sys.stderr)
    if spills:
        print(f"{len(spills)} kernels spill, at most {spills[-1][0]} bytes of the {budget} allowed")
    return 1 if nvcc.returncode != 0 or too_large else 0


if __name__ == "__main__":
    sys.exit(main())

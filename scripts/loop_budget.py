"""Counts the instructions in the attention kernel's hot loops, and fails if one is over budget.

It reads nvcc's object, so it needs no GPU. docs/cuda-kernel.md says what is counted.
"""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
from dataclasses import dataclass

# Where pip puts cuobjdump and nvdisasm, which not every CUDA Toolkit has.
PATH = os.pathsep.join([sysconfig.get_path("purelib") + "/nvidia/cu13/bin", os.environ["PATH"]])
OPTIONS = {"plain": 0, "dropout": 1, "all": 2}
# What every round must run: the products, and the copies of the next tile.
WORK = r"HMMA|LDGSTS"
# A float32 bias is not copied to shared memory, where a bias's tile starts at 0xa000. The load of a
# lane's last bias in a row marks the way on which a row's loads share an address.
WITH_FLOAT32_BIAS = r"HMMA|LDGSTS\S* \[R\d+\+0x\d|LDG\.E R.*\+0xe4\]"


@dataclass(frozen=True)
class Row:
    name: str
    budget: int
    options: str
    passes: tuple[str, ...]
    whole_head: bool = False
    work: str = WORK


TWO_LAUNCHES = ("QueryGradients", "KeyGradients")
ROWS = [
    Row("Forward", 400, "plain", ("Forward",)),
    Row("Forward, dropout", 580, "dropout", ("Forward",)),
    Row("Forward, float32 bias", 600, "all", ("Forward",), work=WITH_FLOAT32_BIAS),
    Row("Forward, 16-bit bias", 600, "all", ("Forward",), work=WORK + "|LDSM"),
    Row("Backward, one launch", 750, "plain", ("KeyGradients",), whole_head=True),
    Row("Backward, one launch, dropout", 1000, "dropout", ("KeyGradients",), whole_head=True),
    Row("Backward, two launches", 1000, "plain", TWO_LAUNCHES),
    Row("Backward, two launches, dropout", 1450, "dropout", TWO_LAUNCHES),
]


def cuobjdump(*arguments: str) -> str:
    command = ["cuobjdump", "-arch", "sm_80", *arguments]
    return subprocess.check_output(command, text=True, env=os.environ | {"PATH": PATH})


def hot_loop(code: list[str], work: str) -> list[str]:
    """The instructions of the round that does the most `work`, and is the shortest of those."""
    jumps = {
        i: int(found[1], 16) // 16
        for i, text in enumerate(code)
        if (found := re.search(r"\bBRA(?!\.DIV)\b.*0x(\w+)$", text))
    }
    is_work = [bool(re.search(work, text)) for text in code]
    rounds = []
    for last, first in jumps.items():
        # From each instruction on to the loop's last: the work left undone, the length, the next.
        onward: dict[int, tuple[int, int, int]] = {last: (0, 1, -1)}
        for i in range(last - 1, first - 1, -1):
            goes_on = not re.match(r"BRA(\.U)? 0x|EXIT|RET", code[i])
            steps = [j for j in (i + 1 if goes_on else -1, jumps.get(i, -1)) if j in onward]
            if steps:
                step = min(steps, key=onward.__getitem__)
                onward[i] = (onward[step][0] - is_work[i], onward[step][1] + 1, step)
        if first < last and first in onward:
            way = [first]
            while way[-1] != last:
                way.append(onward[way[-1]][2])
            rounds.append([code[i] for i in way])
    return min(rounds, key=lambda way: (-sum("HMMA" in text for text in way), len(way)))


def count(file: str, symbols: list[str], row: Row, name: str) -> float:
    """For 16 x 64 scores, in the dearest of the pass's variants for bfloat16 at width 64."""
    variant = (
        rf"\d+{name}IX.*ElementE1ELi64ELNS1_7OptionsE{OPTIONS[row.options]}ELi(\d+)ELi(\d+)E"
        rf"(Li\d+E)*Lb0ELb{int(row.whole_head)}E"
    )
    counts = []
    for symbol in symbols:
        if found := re.search(variant, symbol):
            listing = cuobjdump("-sass", "-fun", symbol, file)
            way = hot_loop(re.findall(r"/\*\w{4,5}\*/\s+(.+?) ?;", listing), row.work)
            for kind in row.work.split("|"):
                if not any(re.search(kind, text) for text in way):
                    sys.exit(f"the hot loop of {symbol} has no {kind}")
            counts.append(len(way) * 16 * 64 / (int(found[1]) * int(found[2])))
    return max(counts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("object", help="such as build/src/attention.cu.o")
    file = parser.parse_args().object
    symbols = re.findall(r"Function (\w+):", cuobjdump("-res-usage", file))
    over = 0
    for row in ROWS:
        total = sum(count(file, symbols, row, name) for name in row.passes)
        over += total > row.budget
        verdict = "over" if total > row.budget else "within"
        print(f"{row.name:32}{total:6.0f} instructions, {verdict} the budget of {row.budget}")
    return 1 if over else 0


if __name__ == "__main__":
    sys.exit(main())

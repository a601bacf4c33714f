"""How well `mlassay bisect layers` finds faults that are planted in the SDXL cases' MLIR.

Each fault changes one operation, at a seeded place. The search gets the original case as its
reference. The exit code is 1 if one is missed, or the mean number of compiles is over the target.

    python benchmarks/layer_search.py
    python benchmarks/layer_search.py --cases full/prompt_encoder --faults 1
"""

import argparse
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

SUITE = Path(__file__).resolve().parents[1] / "suites/sdxl"
MOST_COMPILES = 8
# Each swaps an operation for another that takes the same operands.
FAULTS = {
    "torch.aten.silu ": "torch.aten.relu ",
    "torch.aten.sigmoid ": "torch.aten.tanh ",
    "torch.aten.rsqrt ": "torch.aten.reciprocal ",
    "torch.aten.add.Tensor ": "torch.aten.sub.Tensor ",
    "torch.aten.sub.Tensor ": "torch.aten.add.Tensor ",
    "torch.aten.gelu ": "torch.aten.silu ",
}


def plant(source: Path, generator: random.Random) -> tuple[int, str]:
    """Change one line of the file. Return its number, and what was changed."""
    lines = source.read_text().splitlines()
    old = generator.choice([old for old in FAULTS if any(old in line for line in lines)])
    index = generator.choice([index for index, line in enumerate(lines) if old in line])
    lines[index] = lines[index].replace(old, FAULTS[old])
    if "gelu" in old:  # It has one operand more.
        lines[index] = re.sub(r", %\w+ :", " :", lines[index]).replace(", !torch.str", "")
    source.write_text("\n".join(lines) + "\n")
    return index + 1, f"{old}-> {FAULTS[old]}".replace("torch.aten.", "").strip()


def search(name: str, seed: int, work: Path) -> tuple[bool, int] | None:
    """Return whether the fault was found, and the compiles. None if the test stays green."""
    case = Path(shutil.copytree(SUITE / name, work / f"case_{seed}"))
    line, change = plant(case / "model.mlir", random.Random(seed))
    command = [
        "bisect",
        "layers",
        case,
        "--reference",
        SUITE / name,
        "--to",
        work / f"piece_{seed}",
    ]
    started = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", "mlassay", *command], capture_output=True, text=True, check=False
    )
    label = f"{name}, seed {seed}, line {line}, {change}"
    if "does not fail here" in done.stdout:
        print(f"{label}: the test stays green, so another is planted", flush=True)
        return None
    compiles, _, answer = done.stdout.partition("Found in ")[2].partition(" compiles:")
    found = re.findall(r"model\.mlir:(\d+)", answer) == [str(line)]
    if not found:
        print(done.stdout, done.stderr)
    verdict = "found" if found else "MISSED"
    print(
        f"{label}: {verdict}, {compiles} compiles, {time.monotonic() - started:.0f} s", flush=True
    )
    return found, int(compiles or 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", default=["tiny/unet_f16", "tiny/vae_decoder"])
    parser.add_argument("--faults", type=int, default=10, help="in all, taking the cases in turn")
    parser.add_argument("--jobs", type=int, default=1, help="searches at a time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(args.jobs) as pool:

        def first_red(number: int) -> tuple[bool, int]:
            name, seeds = args.cases[number % len(args.cases)], count(number, 1000)
            return next(filter(None, (search(name, seed, Path(work)) for seed in seeds)))

        results = list(pool.map(first_red, range(args.faults)))
    found, mean = sum(hit for hit, _ in results), statistics.mean(n for _, n in results)
    print(f"{found} of {len(results)} found, in {mean:.1f} compiles on average")
    return int(found < len(results) or mean > MOST_COMPILES)


if __name__ == "__main__":
    sys.exit(main())

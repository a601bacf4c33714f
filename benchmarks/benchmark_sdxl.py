#!/usr/bin/env python3
"""Benchmark SDXL: the prompt encoder, one UNet step, the VAE decoder and the whole pipeline.

Each config gets those that its stack can read. Every other argument goes to `mlassay bench`, such
as --config-files, --results-file and --summary-file: see `mlassay bench --help`.
"""

import argparse
import sys

from mlassay.cli.main import main as mlassay
from mlassay.machine.facts import bundle_root

# The first is the UNet several times over, which the pipeline times already.
# The others are for testing int8, a slow target or another image size.
_LEFT_OUT = (
    "scheduled_unet",
    "unet_shallow",
    "pipeline_shallow",
    "unet_quantizable",
    "unet_int8",
    "unet_1216x832",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--full", action="store_true", help="the full-size models, not the tiny")
    args, others = parser.parse_known_args()
    models = bundle_root() / "suites" / "sdxl" / ("full" if args.full else "tiny")
    folders = [file.parent for file in sorted(models.glob("*/case.json"))]
    cases = [str(folder) for folder in folders if folder.name not in _LEFT_OUT]
    return mlassay(["bench", *cases, "--full", *others])


if __name__ == "__main__":
    sys.exit(main())

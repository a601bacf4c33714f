"""Show what the cache holds, or prune it.

Pruning removes the least recently used items first. It is safe while jobs are running: it keeps
everything used since the earliest of them began, even if the cache then stays over the size.
"""

import argparse
import re
from collections import Counter

from mlassay.cli import common
from mlassay.storage.cache import Cache, inventory, prune
from mlassay.text.markdown import Table
from mlassay.text.wording import size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=["show", "prune"], default="show", help="default: show"
    )
    text = "the size to prune to, such as 20G; 0 empties the cache"
    parser.add_argument("--max-size", type=_size, metavar="SIZE", help=text)
    common.add_cache_dir(parser)
    parser.set_defaults(refuse=parser.error)


def run(args: argparse.Namespace) -> int:
    if (args.action == "prune") != (args.max_size is not None):
        args.refuse("prune and --max-size go together, as in: mlassay cache prune --max-size 20G")
    cache = Cache(args.cache_dir)
    if args.action == "prune" and cache.root.exists():
        removed = prune(cache, args.max_size)
        print(f"removed {len(removed):,} items, {size_text(sum(item.size for item in removed))}")
    items = inventory(cache)
    print(args.cache_dir)
    rows = []
    for kind, count in sorted(Counter(item.kind for item in items).items()):
        size = sum(item.size for item in items if item.kind == kind)
        rows.append([kind, f"{count:,}", size_text(size)])
    total = sum(item.size for item in items)
    rows.append(["total", f"{len(items):,}", size_text(total)])
    print(Table(["kind", "items", "size"], rows, right=[1, 2]).aligned(indent="  "))
    if args.action == "prune" and total > args.max_size:
        print("The rest may be in use by a running job.")
    return 0


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size such as 500M or 20G")
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))

"""Choosing few nodes to leave in float, so that the error stays within a bound."""

from collections.abc import Callable, Collection, Sequence


def nodes_to_keep(
    ranked: Sequence[str], error: Callable[[Collection[str]], float], bound: float
) -> list[str]:
    """Return nodes to leave in float, of which none is needless. `ranked` has the worst first.

    `error` takes the nodes that are in int8. Nodes are taken out, worst first, until the bound is
    met, and then each is put back if the bound holds with it. Nodes that share a tensor help only
    together, which is why the first pass does not ask each to help. A smaller set may exist.
    """
    kept: list[str] = []
    in_int8 = set(ranked)
    for name in ranked:
        if error(in_int8) <= bound:
            break
        kept.append(name)
        in_int8.remove(name)
    while spare := next((n for n in reversed(kept) if error(in_int8 | {n}) <= bound), None):
        kept.remove(spare)
        in_int8.add(spare)
    return kept

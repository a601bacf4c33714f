"""In the worker: putting back PyTorch's own operators where a module spells them out.

Layers and SDXL spell out their norms in f32, and a layer adds its bias after its matmul. Nobody
writes that in PyTorch, where it takes several kernels for one, so it would be no fair yardstick.
Each node's `meta` has the `shape` and `type` that the module declares.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

aten, _CONVERT = torch.ops.aten, torch.ops.prims.convert_element_type.default
_RESHAPES = (torch.reshape, aten.reshape.default)


def fuse(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target is aten.rsqrt.default:
            _fuse_norm(graph, node)
        elif node.target is aten.mm.default:
            _fuse_bias(graph, node)
    graph.eliminate_dead_code()


def _fuse_bias(graph: Graph, product: Node) -> None:
    total: Any = _next(product, aten.add.Tensor)
    if total and _is_per_channel(total.args[1], product.meta["shape"][1:], product):
        _replace(graph, total, torch.addmm, total.args[1], *product.args)


def _fuse_norm(graph: Graph, factor: Any) -> None:
    """Match (x - mean) * rsqrt(variance + epsilon) * weight + bias, with the bias optional."""
    shifted = factor.args[0]
    if shifted.target is not aten.add.Scalar or shifted.args[2:] not in ((), (1,)):
        return
    square = _mean_of(shifted.args[0])
    if not square or square.target is not aten.mul.Tensor or square.args[0] is not square.args[1]:
        return
    centered = square.args[0]
    if centered.target is not aten.sub.Tensor or centered.kwargs.get("alpha", 1) != 1:
        return
    rows, mean = centered.args
    standard = next(iter(factor.users), factor)
    is_product = standard.target is aten.mul.Tensor and standard.args == (centered, factor)
    if _mean_of(mean) is not rows or not is_product:
        return

    reshaped = _next(standard, *_RESHAPES) or standard
    if not (scaled := _next(reshaped, aten.mul.Tensor)):
        return
    summed = _next(scaled, aten.add.Tensor) or scaled
    last = _next(summed, _CONVERT) or summed
    x, shape = _before(rows, _CONVERT), reshaped.meta["shape"]
    if last.meta["type"] != x.meta["type"]:
        return

    by_channel = [node.args[1] for node in dict.fromkeys([scaled, summed])]
    affine = [_before(_before(node, *_RESHAPES), _CONVERT) for node in by_channel]
    weight, bias, *_ = [*affine, None]
    if reshaped is standard:
        channels = broadcast = shape[-1:]
        call: tuple[Any, ...] = torch.layer_norm, x, channels
    else:
        x, channels = _before(x, *_RESHAPES), shape[1:2]
        broadcast, groups = [*channels, *[1] * len(shape[2:])], rows.meta["shape"][:-1]
        is_grouped = len(groups) == 2 and groups[0] == shape[0] and shape[1] % groups[1] == 0
        if not is_grouped or x.meta["shape"] != shape:
            return
        call = torch.group_norm, x, groups[1]
    fits = all(node.meta["shape"] == broadcast for node in by_channel)
    if fits and all(_is_per_channel(node, channels, x) for node in affine):
        _replace(graph, last, *call, weight, bias, shifted.args[1])


def _next(node: Node, *targets: Any) -> Any:
    """Return the node's only user, if that is one of these and takes the node first, unscaled."""
    user, *others = [*node.users] or [node]
    if others or user.target not in targets or user.kwargs.get("alpha", 1) != 1:
        return None
    return user if user.args[0] is node and None not in user.meta["shape"] else None


def _before(node: Any, *targets: Any) -> Any:
    """Skip back over one operator, if it is one of these."""
    return node.args[0] if node.target in targets else node


def _mean_of(node: Any) -> Any:
    """Return what the node is the mean of, if that is over the last axis, which it keeps."""
    if node.target is aten.mean.dim and node.args[1:] == ([-1], True):
        return node.args[0]
    return None


def _is_per_channel(node: Node, channels: list[int], like: Node) -> bool:
    return bool(node.meta["shape"] == channels and node.meta["type"] == like.meta["type"])


def _replace(graph: Graph, node: Node, function: Any, *arguments: Any) -> None:
    with graph.inserting_after(node):
        node.replace_all_uses_with(graph.call_function(function, arguments), propagate_meta=True)

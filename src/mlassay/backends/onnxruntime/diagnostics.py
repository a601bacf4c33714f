"""Reading what ONNX Runtime says when it refuses a model."""

import re

from mlassay.backends.migraphx.diagnostics import cause_of as migraphx_cause

_MIGRAPHX_REFUSED = "Failed to call function"
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : |Load model from .*? failed:"
    # A source location, and the signature of the function there.
    r"|\S+\.(?:cc|cpp|h):\d+ "
    r"(?:(?:[\w:<>*&, ]+ )?[\w:<>~]+\(.*?\)(?: const)?(?: \[with .*?\])? |\w+ )?"
    r"| node with name '.*?'| \(node:'.*| Name:'.*?' Status Message:"
)
# The node's operands, which come before the reason and are often longer than a cause may be.
_IN_NODE = re.compile(r'In Node, \(".*?", (\w+), .*?\) , Error ')
_TOO_NEW = re.compile(
    r"ONNX Runtime only \*guarantees\* support.*?(Opset \d+ is under development)"
)


def cause_of(message: str, stderr: str) -> str:
    """Drop paths, source locations and names of nodes."""
    if _MIGRAPHX_REFUSED in message:  # That is all that the provider says. MIGraphX prints why.
        return f"MIGraphX: {migraphx_cause(message, stderr)}"
    message = " ".join(message.split())
    if too_new := _TOO_NEW.search(message):
        return too_new[1]
    return _NOISE.sub("", _IN_NODE.sub(r"\1: ", message))

"""The part of Actions' expression language that the workflows use."""

import json
import re

_TOKEN = re.compile(r"'[^']*'|&&|\|\||!=|!|[A-Za-z_][\w.-]*\(?")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " not ", "!=": "!="}
_STATUS = re.compile(r"\b(always|cancelled|success|failure)\(")


def evaluate(expression, contexts, succeeded=True):
    def look_up(path):
        value = contexts[path.partition(".")[0]]
        for key in path.split(".")[1:]:
            value = value.get(key, "") if isinstance(value, dict) else ""
        return value

    def translate(found):
        token = found[0]
        if token[0] == "'" or token[-1] == "(":
            return token
        return _OPERATORS.get(token) or f"look_up({token!r})"

    names = {
        "look_up": look_up,
        "always": lambda: True,
        "cancelled": lambda: False,
        "success": lambda: succeeded,
        "fromJSON": json.loads,
        "toJSON": json.dumps,
    }
    return eval(f"({_TOKEN.sub(translate, expression)})", {"__builtins__": {}}, names)


def expand(value, contexts):
    return re.sub(r"\$\{\{(.*?)\}\}", lambda found: str(evaluate(found[1], contexts)), str(value))


def expand_all(mapping, contexts):
    return {key: expand(value, contexts) for key, value in (mapping or {}).items()}


def holds(condition, contexts, succeeded):
    """A condition that asks for no status holds only after success."""
    text = (condition or "success()").strip().removeprefix("${{").removesuffix("}}")
    return bool((succeeded or _STATUS.search(text)) and evaluate(text, contexts, succeeded))

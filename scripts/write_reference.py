#!/usr/bin/env python3
"""Write the manual's two generated pages, from the commands' parsers and the files' models.

`make reference` runs it. Do that after changing an option or a key:
tests/docs/test_reference.py fails until you do.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlassay.cli import main as cli
from mlassay.cli import run
from mlassay.config.checks import json_schema
from mlassay.config.configs import config_model

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by `make reference` from the code. Edit the code, not this page. -->"

Schema = dict[str, Any]


def commands_page() -> str:
    blocks = [
        NOTICE,
        "# Commands",
        "Each command prints the same text with `--help`. Unless it says otherwise, a command "
        "exits with 2 if it is interrupted, and with 4 for a wrong argument, a file that it cannot "
        "read or an unfit machine.",
        _table(
            ["Command", "Purpose"],
            [[f"[`{name}`](#mlassay-{name})", _text(text)] for name, text in cli.COMMANDS.items()],
        ),
    ]
    for name in cli.COMMANDS:
        parser = run.own_options() if name == "run" else _subcommands(cli.parser_for(name))[name]
        blocks += _command(f"mlassay {name}", parser, parser.description)
    return "\n\n".join(blocks) + "\n"


def _subcommands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    return {name: command for group in groups for name, command in group.choices.items()}


def _command(name: str, parser: argparse.ArgumentParser, purpose: str | None) -> Iterator[str]:
    yield f"{'#' * len(name.split())} {name}"
    if purpose:
        yield purpose.strip()
    rows = [
        [_code(_spelling(action)), _text(_help(action))]
        for action in parser._actions
        if not isinstance(action, argparse._HelpAction | argparse._SubParsersAction)
        and action.help != argparse.SUPPRESS
    ]
    if rows:
        yield _table(["Argument", "Meaning"], rows)
    for subname, command in _subcommands(parser).items():
        yield from _command(f"{name} {subname}", command, command.description)


def _spelling(action: argparse.Action) -> str:
    """Spell an argument as a usage line does. argparse's own spelling differs between Pythons."""
    value = action.metavar or action.dest.upper()
    if action.choices and not action.metavar:
        value = "{" + ",".join(map(str, action.choices)) + "}"
    if action.nargs == 0:
        value = ""
    elif action.nargs in ("+", "*"):
        value = f"{value}..."
    return f"{', '.join(action.option_strings)} {value}".strip()


def _help(action: argparse.Action) -> str:
    text = (action.help or "") % vars(action)
    if action.required and action.option_strings:
        text += " (required)"
    return text


def config_keys_page() -> str:
    schema = json_schema(config_model())
    blocks = [
        NOTICE,
        "# Config keys",
        "Every key that a [config](configs.md) may have.",
        *_keys("The top level", schema),
    ]
    for name, definition in schema["$defs"].items():
        blocks += _keys(name, definition)
    return "\n\n".join(blocks) + "\n"


def _keys(title: str, model: Schema) -> Iterator[str]:
    yield f"## {title}"
    if "description" in model:
        yield model["description"]
    rows = []
    for key, field in model["properties"].items():
        if key in model.get("required", ()):
            default = "required"
        elif field.get("default") in (None, "", [], {}):
            default = ""
        elif isinstance(field["default"], dict):
            default = "its defaults"
        else:
            default = _code(json.dumps(field["default"]))
        rows.append([_code(key), _type(field), default, _text(field.get("description", ""))])
    yield _table(["Key", "Type", "Default", "Meaning"], rows)


def _type(field: Schema) -> str:
    if "$ref" in field:
        name = field["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "anyOf" in field:
        return " or ".join(_type(one) for one in field["anyOf"] if one.get("type") != "null")
    if "enum" in field or "const" in field:
        return " or ".join(_code(json.dumps(v)) for v in field.get("enum") or [field["const"]])
    if field["type"] == "array":
        return f"list of {_type(field['items'])}"
    if field["type"] == "object":
        values = field.get("additionalProperties") or next(
            iter(field["patternProperties"].values())
        )
        return f"object of {_type(values)}"
    return str(field["type"])


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def _code(text: str) -> str:
    return f"`{_text(text)}`"


def pages() -> dict[Path, str]:
    return {DOCS / "commands.md": commands_page(), DOCS / "config-keys.md": config_keys_page()}


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, encoding="utf-8")

"""What `mlassay check` holds a config to: its JSON Schema, and the rules that go beyond it."""

import ast
import inspect
import json
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import ModelSchema

from mlassay.cases.case import Case
from mlassay.cases.case_file import CaseFile
from mlassay.cases.layers.layer_list import LayerList
from mlassay.cases.suite import MODEL_LIST_SUFFIXES, SuiteFile
from mlassay.cases.walk import variants_at
from mlassay.config.configs import Config, bundled_configs, config_model, load_config
from mlassay.config.entry_points import BACKENDS, registered
from mlassay.config.lists import (
    ListIndex,
    ListName,
    ListsFile,
    is_glob,
    names_path,
    parts_of,
)
from mlassay.config.python_tests import PythonTests
from mlassay.errors import BadFileError
from mlassay.storage.files import write_atomically

_BUNDLED_NAME = re.compile(r"([a-z]+)_([a-z0-9]+)_([a-z0-9-]+)\.json")
# A case that does not compile cannot also fail to run.
_EXCLUSIVE = {ListName.COMPILE_FAILURES, ListName.RUN_FAILURES}
_NAMED_IN_FULL = 10
_SCHEMA_HEADER = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    # Read by VS Code, which would otherwise flag the JSON5 that these files may hold.
    "allowComments": True,
    "allowTrailingCommas": True,
}


def check_config(path: Path, cases: Sequence[Case], *, suites_given: bool) -> list[str]:
    """Return the problems. A user's lists can be stale only against the user's suite."""
    try:
        config = load_config(path)
    except BadFileError as error:
        return [str(error)]
    problems = list(_list_problems(config))
    problems += [f"{path}: {text}" for text in config.settings.section.problems(path.parent)]
    bundled = path in bundled_configs()
    if bundled:
        problems += _bundled_problems(config)
    if bundled != suites_given:
        suites = {case.suite.name for case in cases if case.suite.name}
        problems += stale_entries(config, cases, suites)
        if bundled and (unknown := config.settings.suite_lists.keys() - suites):
            problems.append(f"{path}: suite_lists names no suite: {', '.join(sorted(unknown))}")
    return problems


def _list_problems(config: Config) -> Iterator[str]:
    places: dict[tuple[Path, str, str | None], Counter[ListName]] = {}
    for listing in config.lists.listings:
        key = listing.file, "/".join(parts_of(listing.entry.case)), listing.entry.versions
        places.setdefault(key, Counter())[listing.list_name] += 1
    for (file, name, _), lists in places.items():
        for list_name, count in lists.items():
            if count > 1:
                yield f"{file}: '{name}' is in {list_name} more than once"
        if lists.keys() >= _EXCLUSIVE:
            yield f"{file}: '{name}' is in both {' and '.join(sorted(_EXCLUSIVE))}"


def _bundled_problems(config: Config) -> Iterator[str]:
    path, settings = config.path, config.settings
    if not (name := _BUNDLED_NAME.fullmatch(path.name)):
        yield f"{path}: a bundled config is named [framework]_[device]_[options].json"
    elif name[1] != settings.backend:
        yield f"{path}: its name says {name[1]}, but its settings are for {settings.backend}"
    if settings.config_name != path.stem:
        yield f"{path}: config_name must be '{path.stem}', not '{settings.config_name}'"
    for listing in config.lists.listings:
        if not listing.entry.reason:
            yield f"{listing.file}: '{listing.entry.case}' in {listing.list_name} has no reason"


def stale_entries(
    config: Config,
    cases: Iterable[Case],
    suites: Collection[str],
    python_tests: PythonTests | None = None,
) -> list[str]:
    """Return one message for each file with such entries.

    `cases` is read only as far as needed. A suite's own lists are judged only if it is in `suites`.
    """
    judged = [item for item in config.lists.listings if item.suite is None or item.suite in suites]
    index, unseen = ListIndex(judged), set(judged)
    patterns = config.settings.section.case_patterns(suites) | set(config.settings.golden_times_ms)
    if not unseen and not patterns:
        return []
    ancestors: set[Path] = set()
    model_lists: set[str] = set()
    for case in cases:
        if case.row:
            model_lists.add(case.name)
        unseen.difference_update(index.naming(case.folder.parts, case.variant, case.suite.name))
        for path in case.paths:
            patterns -= {pattern for pattern in patterns if names_path(pattern, path)}
        if case.folder.parent not in ancestors:
            ancestors.update(case.folder.parents)
        if not unseen and not patterns:
            break

    by_file, known_variants = {config.path: sorted(patterns)}, cache(variants_at)
    python_tests = python_tests or PythonTests.around(config.path)
    for listing in judged:
        name = listing.entry.case
        if listing not in unseen or _exists_under(ancestors, name, known_variants):
            continue
        if _is_row_of_another_list(name, model_lists):
            continue
        if listing.suite or not python_tests.include(name):
            by_file.setdefault(listing.file, []).append(name)
    return [f"{file}: {_describe(names)}" for file, names in by_file.items() if names]


def _is_row_of_another_list(name: str, read: Collection[str]) -> bool:
    """No walk finds a model list, so only a run of that list can tell."""
    lists = [part for part in parts_of(name) if part.lower().endswith(MODEL_LIST_SUFFIXES)]
    return bool(lists) and lists[-1] not in read


def _exists_under(ancestors: set[Path], name: str, variants_in: Callable[[Path], set[str]]) -> bool:
    """Look beyond the cases that were found: the user may have named only a part of a tree."""
    if is_glob(name):
        return False
    for ancestor in ancestors:
        path = ancestor.joinpath(*parts_of(name))
        if path.is_dir() and any(path.glob("*.mlir*")):
            return True
        if variants_in(path) or path.name in variants_in(path.parent):
            return True
    return False


def _describe(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    shown = ", ".join(names[:_NAMED_IN_FULL])
    if len(names) > _NAMED_IN_FULL:
        shown += f" and {len(names) - _NAMED_IN_FULL} more"
    count = "1 stale entry names" if len(names) == 1 else f"{len(names)} stale entries name"
    return f"{count} no case: {shown}"


def write_schemas(folder: Path) -> list[Path]:
    models: dict[str, type[BaseModel]] = {
        "config": config_model(),
        "lists": ListsFile,
        "case": CaseFile,
        "suite": SuiteFile,
        "layers": LayerList,
    }
    paths = {folder / f"{name}.schema.json": model for name, model in models.items()}
    for path, model in paths.items():
        schema = _SCHEMA_HEADER | json_schema(model)
        write_atomically(path, json.dumps(schema, indent=2) + "\n")
    return list(paths)


def json_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Return the model's JSON Schema, in which each key's docstring is its description."""
    return model.model_json_schema(schema_generator=_WithDocstrings)


class _WithDocstrings(GenerateJsonSchema):
    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        result, model = super().model_schema(schema), schema["cls"]
        docstrings = _key_docstrings(model)
        if model is config_model():  # It has copies of these sections' keys.
            for backend in registered(BACKENDS).values():
                if backend.section.at_top_level:
                    docstrings |= _key_docstrings(backend.section)
        for name, field in model.model_fields.items():
            if name in docstrings:
                key = result["properties"][field.alias or name]
                key.setdefault("description", docstrings[name])
        return result


def _key_docstrings(model: type[BaseModel]) -> dict[str, str]:
    docstrings = {}
    for cls in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        try:
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
        except OSError:  # A plug-in may make its class at run time.
            continue
        assert isinstance(definition, ast.ClassDef)
        for statements in pairwise(definition.body):
            match statements:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = inspect.cleandoc(text)
    return docstrings

"""JSON Schemas of the files that people write, for editors."""

import json
from pathlib import Path

from pydantic import BaseModel

from mlassay.cases.case_file import CaseFile
from mlassay.cases.suite import SuiteFile
from mlassay.config.configs import config_model
from mlassay.config.lists import ListsFile
from mlassay.storage.files import write_atomically

_HEADER = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    # Read by VS Code, which would otherwise flag the JSON5 that these files may hold.
    "allowComments": True,
    "allowTrailingCommas": True,
}


def write_schemas(folder: Path) -> list[Path]:
    models: dict[str, type[BaseModel]] = {
        "config": config_model(),
        "lists": ListsFile,
        "case": CaseFile,
        "suite": SuiteFile,
    }
    paths = {folder / f"{name}.schema.json": model for name, model in models.items()}
    for path, model in paths.items():
        write_atomically(path, json.dumps(_HEADER | model.model_json_schema(), indent=2) + "\n")
    return list(paths)

"""A row of a model list as a case. Preparing it gives its model's case, under the row's name."""

import glob
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from mlassay.cases.bare_onnx import BareOnnxCase, InputChoice
from mlassay.cases.case import Case, FileFinder, ListRow
from mlassay.cases.case_json import JsonCase
from mlassay.cases.model_lists.rows import ListedModel, read_rows
from mlassay.cases.suite import Suite
from mlassay.errors import BadFileError, MlassayError, OptionalFileError
from mlassay.machine.facts import bundle_root
from mlassay.references.precisions import QUANTIZED

CasesAt = Callable[[Path], list[Case]]


def read_model_list(file: Path, suite: Suite, cases_at: CasesAt) -> list[Case]:
    """A list that cannot be read raises `BadFileError`. A bad model is an error of its row."""
    cases: list[Case] = []
    for listed in read_rows(file):
        cases.append(
            RowCase(
                suite,
                file,  # As their folder, so that rows are named and listed as LIST/ROW.
                file,
                listed.name,
                batch_size=listed.batch,
                row=ListRow(file, listed.precision, listed.flags),
                listed=listed,
                cases_at=cases_at,
            )
        )
    return cases


@dataclass(frozen=True, kw_only=True)
class RowCase(Case):
    listed: ListedModel
    cases_at: CasesAt

    def prepared(self, files: FileFinder, seconds: float | None) -> Case:
        try:
            row = self._row_with_samples()
            case = self._case_at_size(row, files)
            case = case.prepared(replace(files, case=case), seconds)
            if case.problem:
                raise BadFileError(case.problem)
            self._check_precision(case, row)
        except OptionalFileError as error:
            return replace(self, skip=str(error))
        except (MlassayError, OSError) as error:
            return replace(self, problem=f"{self.file}:{self.listed.line}: {error}")
        case = case.without_goldens()  # They hold only for the case's own flags.
        return replace(case, variant=self.variant, batch_size=self.batch_size, marks=(), row=row)

    def _row_with_samples(self) -> ListRow:
        assert self.row is not None
        listed = self.listed
        if not listed.samples:
            return self.row
        pattern = os.path.expanduser(listed.samples.replace("\\", "/"))  # noqa: PTH111
        if (self.file.parent / pattern).is_dir():
            pattern = f"{glob.escape(pattern)}/*.npz"
        return replace(
            self.row,
            samples=str(Path(glob.escape(str(self.file.parent)), pattern)),
            accuracy=listed.accuracy,
            float_model=self._cases_named(listed.float_model)[0] if listed.float_model else None,
        )

    def _case_at_size(self, row: ListRow, files: FileFinder) -> Case:
        """Prefer a test that the case has. For any other size, references are made anew."""
        listed, cases = self.listed, self._cases_named(self.listed.model)
        first, choice = cases[0], InputChoice(listed.batch, listed.dimensions, row.samples)
        if isinstance(first, BareOnnxCase):
            return replace(first, choice=choice)
        for case in cases:
            if case.problem or case.skip or self._has_size(case):
                return case
        if not (isinstance(first, JsonCase) and _is_dynamic(first)):
            sizes = " or ".join(dict.fromkeys(str(case.batch_size) for case in cases))
            raise BadFileError(f"{listed.model} has fixed shapes, with a batch of {sizes}")
        path = first.assembled(replace(files, case=first), keep_dynamic=True).path
        choice = replace(choice, shapes={item.name: item.shape for item in first.input_specs})
        return BareOnnxCase(first.suite, path.parent, path, onnx=path.name, choice=choice)

    def _has_size(self, case: Case) -> bool:
        if self.listed.dimensions:
            return False
        # A case of a model with fixed shapes need not state its batch size.
        leading = {item.shape[:1] for item in case.input_specs}
        return self.batch_size == case.batch_size or leading == {(self.batch_size,)}

    def _cases_named(self, text: str) -> list[Case]:
        """Take an address, an ONNX file, a case's folder or FOLDER/VARIANT, ours or bundled."""
        if "://" in text:
            return [BareOnnxCase(self.suite, self.file.parent, self.file, onnx=text)]
        name, found = Path(text.replace("\\", "/")).expanduser(), list[Case]()
        for root in (self.file.parent, bundle_root(), bundle_root() / "suites"):
            path = Path(os.path.normpath(root / name))
            if path.is_file() and path.suffix.lower() == ".onnx":
                return [BareOnnxCase(self.suite, path.parent, path, onnx=path.name)]
            if path.is_file():
                found = [case for case in self.cases_at(path.parent) if case.file == path]
            elif path.is_dir():
                found = self.cases_at(path)
            elif path.parent.is_dir():
                found = [case for case in self.cases_at(path.parent) if case.variant == path.name]
            if found or path.exists():
                break
        if not found:
            raise BadFileError(f"{self.file.parent / name} is no ONNX file and no case")
        if len(found) > 1 and not found[0].first_variant_is_default:
            raise BadFileError(
                f"{text} holds several tests: name one, as {text}/{found[0].variant}"
            )
        if found[0].own_config:
            raise BadFileError(f"{text} carries its own config, so it cannot be a row")
        return found

    def _check_precision(self, case: Case, row: ListRow) -> None:
        """A rate must not stand under the name of a precision that the model does not run in."""
        if case.skip:
            return
        if (
            case.precision in ("f16", "bf16")
            and row.floats != case.precision
            and not row.eight_bits
        ):
            raise BadFileError(f"the model is in {case.precision}, not {row.precision}")
        if case.precision == QUANTIZED and not row.eight_bits:
            raise BadFileError(f"the model is quantized, so it cannot run in {row.precision}")
        if case.precision == QUANTIZED and row.samples and not row.float_model:
            raise BadFileError("the model is quantized, so its accuracy needs a 'float_model'")


def _is_dynamic(case: JsonCase) -> bool:
    return bool(case.onnx and (case.document.dynamic_shapes or case.document.data_sets))

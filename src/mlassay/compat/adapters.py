"""Released signatures that the code behind them no longer has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlassay.backends import interface
from mlassay.cases.case_json import cases_of
from mlassay.cases.flag_files import FlagFileCase
from mlassay.perf.sampling import BenchmarkSubject, SamplingBudget, time_subjects
from mlassay.spec import cases
from mlassay.spec.case_file import CaseFile
from mlassay.spec.suite import Suite


class Toolchains(interface.Toolchains):
    def __init__(
        self,
        iree_bin_dir: Path | None = None,
        migraphx_root: Path | None = None,
        bundle: Path | None = None,
        write_bundle: Path | None = None,
        *,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        builds = {"--iree-bin-dir": iree_bin_dir, "--migraphx-root": migraphx_root}
        given = {flag: folder for flag, folder in builds.items() if folder}
        super().__init__({**(options or {}), **given}, bundle, write_bundle)

    @property
    def iree_bin_dir(self) -> Path | None:
        return self.options.get("--iree-bin-dir")

    @property
    def migraphx_root(self) -> Path | None:
        return self.options.get("--migraphx-root")


class _AnyCase(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cases.Case)


class Case(metaclass=_AnyCase):
    """Makes a case of the format that `document` or `flag_file` stands for."""

    def __new__(  # type: ignore[misc]
        cls,
        suite: Suite,
        folder: Path,
        file: Path,
        variant: str = "",
        modules: tuple[str, ...] = (),
        onnx: str | None = None,
        remote_files: Mapping[str, cases.Remote] | None = None,
        document: CaseFile | None = None,
        flag_file: str | None = None,
        skip: str | None = None,
        problem: str | None = None,
    ) -> cases.Case:
        case = cases.Case(suite, folder, file)
        if document:
            made = cases_of(document.model_copy(update={"batches": ()}), folder, suite)
            case = next((one for one in made if one.variant == variant), made[0])
        elif flag_file:
            case = FlagFileCase(suite, folder, file, flag_file=flag_file)
        return replace(
            case,
            file=file,
            variant=variant,
            modules=modules,
            onnx=onnx,
            remote_files=remote_files or {},
            skip=skip,
            problem=problem,
        )


def time_case(contenders: Sequence[BenchmarkSubject], effort: SamplingBudget) -> None:
    time_subjects(contenders, effort)

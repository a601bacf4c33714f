"""What the layer search needs: a way to cut pieces out of a model, and a reference for them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mlassay.backends.faults import StageError
from mlassay.backends.interface import Toolchains, backend_of
from mlassay.cases.case import Case, Invocation
from mlassay.config.configs import DEFAULT_CONFIG, Config, load_configs
from mlassay.errors import UnfitError
from mlassay.graphs.network import Cut, Network
from mlassay.numerics.element_types import Tensor
from mlassay.pipeline.outcomes import list_for
from mlassay.pipeline.target import Target
from mlassay.triage.case_names import bundled_original
from mlassay.triage.settings import settings_of, with_settings
from mlassay.triage.trials import Trials, describe


class CannotCutError(Exception):
    """No case can express the piece, or the reference cannot compute it."""


class Cutter(ABC):
    """Turns pieces of a model into cases, with the inputs that they get in a correct run of it.

    The search calls `expect_wrong` once if the failure is wrong numbers, `draft` for each piece
    that it tries, and `write` for the one that it reports.
    """

    network: Network
    identity: object
    """For the journal: what the pieces' inputs and references depend on, as JSON can hold it."""

    @abstractmethod
    def expect_wrong(self, matched: list[bool]) -> None:
        """Give the pieces references from now on. `matched` is the verdict on each output."""

    @abstractmethod
    def draft(self, cut: Cut, folder: Path, cleanup: ExitStack) -> Case:
        """Return the piece for one trial. It reads its weights where the model has them.

        `cleanup` is closed when the trial is over.
        """

    @abstractmethod
    def write(self, cut: Cut, folder: Path, description: str) -> Case:
        """Write the piece as a case that needs no other file."""

    def type_text(self, name: str) -> str:
        return str(self.network.types.get(name, "?"))


@dataclass(frozen=True)
class ReferenceChoice:
    """What the user gave. Whatever is left out is as in the failing test; with nothing, the CPU."""

    case: Case | None = None
    config: Config | None = None
    build: Path | None = None


class ReferenceRunner:
    """Runs pieces under the trusted config and build, which are probed only when first needed."""

    def __init__(self, trials: Trials, failing: Target, choice: ReferenceChoice) -> None:
        self._trials, self._failing, self.choice = trials, failing, choice
        self.programs: set[str] = set()
        """The digests of those that it compiled."""

    @cached_property
    def target(self) -> Target:
        trials, choice = self._trials, self.choice
        if choice == ReferenceChoice():
            return piece_target(trials, load_configs([DEFAULT_CONFIG])[0], Toolchains())
        config, toolchains = choice.config or self._failing.config, trials.options.toolchains
        if choice.build:
            if (option := backend_of(config).build_option) is None:
                raise UnfitError(f"the back end {config.settings.backend} takes no other build")
            toolchains = toolchains.with_value(option, choice.build)
        return piece_target(trials, config, toolchains)

    def original_case(self) -> Case | None:
        """Return the case that the reference runs, if it is not the failing one.

        A failing test that is its own reference differs in nothing. If its case is an edited copy
        of a bundled one, that is taken instead.
        """
        case = self._trials.case
        ours, theirs = (
            [settings_of(target.config, case), target.stack]
            for target in (self._failing, self.target)
        )
        if self.choice.case or ours != theirs:
            return self.choice.case
        if not (original := bundled_original(case)):
            raise UnfitError(
                f"the reference, {self.target.config.name}, is what fails. Name one that passes "
                "with --reference-config, --reference-release or --reference-build, or give the "
                "original of an edited case as --reference."
            )
        self._trials.say(f"The reference is {original.name}, of which this is an edited copy.")
        self.choice = ReferenceChoice(original)
        return original

    def results(self, piece: Case, invocations: Sequence[Invocation]) -> list[list[Tensor]]:
        """Compile the piece, and return what each invocation gives."""
        try:
            with self.target.compiled(piece) as attempt:
                assert attempt.program is not None
                self.programs.add(attempt.program.sha256)
                runs = [attempt.run(invocation) for invocation in invocations]
        except StageError as error:
            problem = f"the reference fails at {error.failure.stage}: {error.failure.cause}"
            if list_for(error.failure):  # The compiler's failure: another piece may get through.
                raise CannotCutError(problem) from error
            raise UnfitError(problem) from error
        return [_present(results) for results in runs]

    def why_nothing_differs(self) -> str:
        """Test the reference on the whole case, which is too slow to do before every search."""
        found = "No piece differs from the reference by more than rounding explains."
        if not self.programs:  # ONNX Runtime was the reference, and has been checked.
            return found
        case = self.choice.case or self._trials.case
        record = self._trials.test(self.target, str(case.folder), lambda: case)
        if record.failure:
            return f"{found} The reference fails too ({describe(record)}), so choose another."
        return f"{found} Rounding errors add up to more than the case's tolerance allows."


def piece_target(trials: Trials, config: Config, toolchains: Toolchains | None = None) -> Target:
    """A piece has another name and other inputs than those that the config may refer to."""
    settings = settings_of(config, trials.case, for_piece=True)
    return trials.target(with_settings(config, settings), toolchains)


def _present(results: Sequence[Tensor | None]) -> list[Tensor]:
    return [result for result in results if result is not None]

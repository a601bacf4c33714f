"""The result record, and the one reader and writer of the files that mlassay stores.

Everything that reports on a run reads records and nothing else.
"""

from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, PlainSerializer, ValidationError

from mlassay.errors import BadFileError
from mlassay.kernels import Kernel
from mlassay.metrics import METRICS, Figures
from mlassay.storage.files import (
    MIB,
    GrowingFile,
    decode_text,
    read_bytes,
    without_torn_item,
    write_atomically,
)
from mlassay.storage.redaction import redact, redact_environment

RESULTS_LIMIT = 512 * MIB
A_RESULTS_FILE = "a file written by --results-file"
NOT_FINISHED = "The run has not finished: it is still going, or it was killed."
NO_REFERENCE = "there is no reference"
LOADED_CODE_DIGEST = "loaded_sha256"
"""In a stack's details: a digest of the code that a run loads. Without it, no result is reused."""

Redacted = Annotated[str, AfterValidator(redact), PlainSerializer(redact)]
"""Text that may quote a credential, which it loses as it is made, read or written."""
Environment = Annotated[dict[str, str], AfterValidator(redact_environment)]


class Outcome(StrEnum):
    """In the order in which reports list them. `pipeline.outcomes` decides which one applies."""

    ERROR = "error"
    FAILED = "failed"
    TIMEOUT = "timeout"
    UNEXPECTED_PASS = "unexpected pass"
    FLAKY = "flaky"
    PASSED = "passed"
    EXPECTED_FAILURE = "expected failure"
    SKIPPED = "skipped"

    @property
    def green(self) -> bool:
        return self not in (self.ERROR, self.FAILED, self.TIMEOUT, self.UNEXPECTED_PASS)


class Stage(StrEnum):
    PREPARE = "prepare"
    QUANTIZE = "quantize"
    COMPILE = "compile"
    RUN = "run"
    COMPARE = "compare"


class Extent(StrEnum):
    """How far a test got without a failure. `pipeline.verification` defines the last two."""

    NOTHING = "nothing"
    COMPILED = "compiled"
    RAN_UNCHECKED = "ran unchecked"
    VERIFIED = "verified"


class FailureKind(StrEnum):
    DIAGNOSTIC = "diagnostic"
    """The tool refused the program and said why."""
    CRASH = "crash"
    MEMORY_FAULT = "GPU memory fault"
    WRONG_OUTPUT = "wrong output"
    TIMEOUT = "timeout"
    GOLDEN = "golden value"
    """A figure is beyond the limit that the test sets. No list excuses it: the limit is edited."""
    MACHINE = "machine fault"
    CASE = "case fault"
    HARNESS = "harness fault"


class SkipKind(StrEnum):
    LISTED = "listed"
    """The config's own lists ask for it."""
    UNSUITED = "unsuited"
    """The case has no form for this stack, or no tolerance for this precision."""
    CASE = "case"
    """The case asks for it, or cannot be read as a case."""
    MISSING_FILE = "missing file"


class Stored(BaseModel):
    # An error of infinity must survive the trip through JSON.
    model_config = ConfigDict(ser_json_inf_nan="strings")


class Measured(Stored):
    """Holds figures for the table of metrics.

    A subclass declares the dict `metrics`. A metric that the subclass has a field for, such as
    `dispatch_count`, is stored in that field instead.
    """

    @property
    def figures(self) -> dict[str, float]:
        fields = vars(self)
        own = {m.name: fields[m.name] for m in METRICS if fields.get(m.name) is not None}
        return {**own, **fields["metrics"]}

    def set_figures(self, figures: Figures) -> None:
        for name, value in figures.items():
            if name in type(self).model_fields:
                setattr(self, name, value)
            else:
                vars(self)["metrics"][name] = value


class Failure(Stored):
    stage: Stage
    kind: FailureKind
    cause: Redacted
    """One line without locations, equal for failures that have the same diagnostic."""
    details: Redacted = ""
    command: Redacted = ""
    """Repeats the failing step in a shell."""
    needs_kind: bool = False
    """A plain name in a list does not excuse it, but only an entry that gives its kind."""
    second_call: bool = False
    """It came on the second call in one process."""


class Step(Stored):
    """One timed part of a stage. A cached step keeps the figures of the time it was done."""

    stage: Stage
    name: str
    seconds: float
    peak_memory_bytes: int | None = None
    """Of the host. It is unknown for a small tool that ends within 0.1 s."""
    cached: bool = False
    cpu_seconds: float | None = None
    passes: dict[str, float] = {}
    """The seconds of a compiler's slowest passes."""
    device: Literal["CPU", "GPU"] | None = None
    """What did the work, where the back end says so."""


class OutputError(Stored):
    """How far one output is from its reference."""

    name: str
    matches: bool
    largest_error: float | None = None
    relative_l2: float | None = None
    share_off: float | None = None
    reference_source: str = ""
    """What computed the reference and what confirmed it, if the case says."""
    unchecked: list[str] = []
    """The parts of the output that a match does not vouch for."""


class GoldenCheck(Stored):
    """One figure of a test, held against its golden value."""

    metric: str
    value: float
    golden: float
    limit: float
    """The golden value times its tolerance factor."""

    @property
    def passes(self) -> bool:
        return self.value <= self.limit


class AccuracyCheck(Stored):
    """One figure of agreement with the float model: its mean over the samples."""

    metric: str
    value: float
    least: float | None = None
    samples: int

    @property
    def passes(self) -> bool:
        return self.least is None or self.value >= self.least


class Stack(Stored):
    """The compiler, runtime and device under test."""

    backend: str
    compiler_version: str | None = None
    compiler_commit: str | None = None
    runtime_version: str | None = None
    runtime_commit: str | None = None
    device: str | None = None
    driver: str | None = None
    details: dict[str, str] = {}


class Runner(Stored):
    """The machine and the harness."""

    name: str
    system: str
    cpu: str
    cores: int
    memory_bytes: int
    python: str
    harness_version: str
    harness_commit: str | None = None
    tested_commit: str | None = None
    """The commit that GitHub Actions is testing."""
    job_url: str | None = None


class EarlierRun(Stored):
    """The run from which a result was reused."""

    started: datetime
    runner: str
    tested_commit: str | None = None
    job_url: str | None = None


class LayerFacts(Stored):
    """What a test from a layer list computes."""

    kind: str
    """conv, matmul, attention, group_norm or layer_norm."""
    dtype: str
    sizes: dict[str, int]
    flops: int
    family: str
    """Equal for the same layer at another batch size, image size or number of tokens."""
    size: str
    """Names those sizes."""
    model: str = ""
    """The model whose list it is in, if the list is a model's."""
    count: int = 1
    """How often that model runs it."""


class Record(Measured):
    """One test: a case under a config."""

    file_format: Literal["mlassay_record_v1"] = "mlassay_record_v1"
    test_id: str = ""
    case: str
    variant: str = ""
    case_folder: str = ""
    suite: str | None = None
    layer: LayerFacts | None = None
    precision: str = ""
    """For a row of a model list: the one that it asks for."""
    config: str
    config_file: str = ""
    own_config: bool = False
    """The test carries its own flags and device, and `config_file` is the test's file."""
    started: datetime
    outcome: Outcome
    reason: Redacted = ""
    """Why it was skipped or expected to fail, or which list to edit."""
    intermittent: bool = False
    """It is green, and an entry for an intermittent failure applied to it."""
    marked_xfail: bool = False
    """pytest's own mark excused it, so no list has to."""
    skip_kind: SkipKind | None = None
    extent: Extent = Extent.NOTHING
    unchecked: list[str] = []
    """Why it ran unchecked. Release 0.1 gave no reasons, and had only `NO_REFERENCE`."""
    second_call_checked: bool = False
    run_requested: bool = True
    failure: Failure | None = None
    triage_command: Redacted = ""
    """For a red test: the next step towards its cause."""
    images: list[str] = []
    """Pictures of a wrong image: expected, actual and difference."""
    retried_failures: list[Failure] = []
    warnings: list[Redacted] = []
    steps: list[Step] = []
    outputs: list[OutputError] = []
    goldens: list[GoldenCheck] = []
    accuracy: list[AccuracyCheck] = []
    dispatch_count: int | None = None
    binary_bytes: int | None = None
    metrics: dict[str, int | float] = {}
    kernels: list[Kernel] = []
    binary_sha256: str | None = None
    compile_flags: list[Redacted] = []
    run_flags: list[Redacted] = []
    environment: Environment = {}
    inherited_environment: Environment = {}
    """The variables of the harness's own environment that can change what a stack does."""
    repeat: int = 1
    """How many runs were asked for."""
    run_key: str | None = None
    """A digest of all that its run depended on. None if nothing ran, or it would not repeat."""
    reused_from: EarlierRun | None = None
    """It compiled, but did not run: that run had the same key, and gave this result."""
    leased_device: str | None = None
    stack: Stack | None = None
    runner: Runner | None = None

    @property
    def name(self) -> str:
        return f"{self.case}/{self.variant}" if self.variant else self.case

    @property
    def program_name(self) -> str:
        """As `Case.program_name`."""
        return self.name if self.precision or self.layer else self.case

    @property
    def label(self) -> str:
        return f"{self.name} [{self.config}]"


class Shard(Stored):
    """One job's place in a run that is split over several."""

    index: int
    count: int
    tests_in_all: int
    plan: str
    """A digest of which test goes to which shard. All shards of one run have the same."""


class Results(Stored):
    """A results file: the records of one run."""

    file_format: Literal["mlassay_results_v1"]
    started: datetime
    seconds: float
    incomplete: Redacted | None = None
    """Why the run did not get through its tests, if it did not."""
    warnings: list[Redacted] = []
    shard: Shard | None = None
    records: list[Record]

    @classmethod
    def unfinished(cls, why: str = NOT_FINISHED) -> Self:
        now = datetime.now(UTC)
        return cls(
            file_format="mlassay_results_v1", started=now, seconds=0, incomplete=why, records=[]
        )

    @property
    def green(self) -> bool:
        complete = self.incomplete is None and bool(self.records or self.shard)
        as_expected = all(record.outcome.green for record in self.records)
        return complete and as_expected and not self.tested_nothing

    @property
    def idle_configs(self) -> list[str]:
        """The configs of which every test was skipped, and not by their own lists alone.

        A shard has none, since the other shards may hold their tests.
        """
        tested = {r.config for r in self.records if r.outcome is not Outcome.SKIPPED}
        unasked = {record.config for record in self._unasked_skips if not record.own_config}
        return sorted(unasked - tested)

    @property
    def tested_nothing(self) -> bool:
        all_skipped = all(record.outcome is Outcome.SKIPPED for record in self.records)
        return all_skipped and bool(self._unasked_skips)

    @property
    def _unasked_skips(self) -> list[Record]:
        skips = [r for r in self.records if r.skip_kind not in (None, SkipKind.LISTED)]
        return [] if self.shard else skips


Model = TypeVar("Model", bound=BaseModel)


def parse_stored(text: str, model: type[Model], complaint: str, remedy: str = "") -> Model:
    """Raises `BadFileError` with the complaint, the first problem in the text, and the remedy."""
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        problem = f"{where}: {first['msg']}" if where else first["msg"]
        raise BadFileError(f"{complaint} ({problem}){remedy and f': {remedy}'}") from error


def read_stored(
    path: Path, model: type[Model], what: str = "what was expected", remedy: str = ""
) -> Model:
    """`what` completes the message "PATH is not ...", for a file that does not fit the model."""
    text = decode_text(without_torn_item(read_bytes(path, RESULTS_LIMIT)), path)
    return parse_stored(text, model, f"{path} is not {what}", remedy)


def write_stored(path: Path, content: Stored) -> None:
    write_atomically(path, content.model_dump_json(indent=1) + "\n")


def read_results(path: Path) -> Results:
    return read_stored(path, Results, A_RESULTS_FILE)


def begin_results(path: Path) -> GrowingFile:
    """Replace the file by that of an unfinished run, to which records can be added as JSON."""
    return GrowingFile(path, Results.unfinished().model_dump_json())


def write_results(path: Path, results: Results) -> None:
    write_stored(path, results)

"""Joining the results of several jobs, and checking that together they are complete."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta

from mlassay.records import Record, Results, Shard
from mlassay.text.wording import build_text

_NAMED = 5
# GitHub gives up a job that has waited this long for a runner.
_LONGEST_WAIT = timedelta(hours=24)


def merge_results(parts: Mapping[str, Results]) -> Results:
    """Merge results by their files' names. Anything missing, doubled or mixed is incomplete."""
    problems = [f"{name}: {part.incomplete}" for name, part in parts.items() if part.incomplete]
    problems += _shard_problems(parts)
    problems += _mixed_origins(parts)
    records, warnings = [], []
    for part in parts.values():
        records += part.records
        warnings += part.warnings
    runs = Counter(record.label for record in records)
    if twice := sorted(name for name, count in runs.items() if count > 1):
        problems.append(
            f"Tests that appear more than once ({len(twice)}): {', '.join(twice[:_NAMED])}"
        )
    return Results(
        file_format="mlassay_results_v1",
        started=min(part.started for part in parts.values()),
        seconds=max(part.seconds for part in parts.values()),
        incomplete="\n".join(problems) or None,
        warnings=list(dict.fromkeys([*warnings, *_far_apart(parts)])),
        records=records,
    )


def _mixed_origins(parts: Mapping[str, Results]) -> Iterator[str]:
    """All results of one config must come from one compiler, commit and workflow run."""
    origins: dict[str, Callable[[Record], str | None]] = {
        "compilers": _compiler,
        "runtimes": lambda record: record.stack.runtime_version if record.stack else None,
        "commits": lambda record: record.runner.tested_commit if record.runner else None,
        "workflow runs": lambda record: record.runner.job_url if record.runner else None,
    }
    for what, origin_of in origins.items():
        files: dict[str, dict[str, str]] = defaultdict(dict)
        for name, part in parts.items():
            for record in part.records:
                if origin := origin_of(record):
                    files[record.config].setdefault(origin, name)
        for config, found in files.items():
            if len(found) > 1:
                places = ", ".join(f"{origin} in {name}" for origin, name in found.items())
                yield f"The results of {config} come from different {what}: {places}."


def _compiler(record: Record) -> str | None:
    if not (stack := record.stack):
        return None
    build = build_text(stack.compiler_version, stack.compiler_commit)
    digest = stack.details.get("compiler_sha256")
    return f"{build} with the digest {digest[:10]}" if digest else build


def _far_apart(parts: Mapping[str, Results]) -> list[str]:
    """Outside a workflow, only their times can show that results are left from an earlier run."""
    names = sorted(parts, key=lambda name: parts[name].started)
    if (gap := parts[names[-1]].started - parts[names[0]].started) <= _LONGEST_WAIT:
        return []
    hours = gap // timedelta(hours=1)
    return [f"{names[0]} started {hours:,} hours before {names[-1]}, so it may be of another run."]


def _shard_problems(parts: Mapping[str, Results]) -> Iterator[str]:
    """Shards that split other tests, or split them differently, have another plan."""
    plans: dict[str, list[tuple[str, Shard, int]]] = defaultdict(list)
    for name, part in parts.items():
        if part.shard:
            tests = {record.test_id or record.label for record in part.records}
            plans[part.shard.plan].append((name, part.shard, len(tests)))
    for members in plans.values():
        name, first, _ = members[0]
        present = {shard.index for _, shard, _ in members}
        hint = "; shards need the same tests and --durations-file" if len(plans) > 1 else ""
        missing = [f"{i}/{first.count}" for i in range(1, first.count + 1) if i not in present]
        if missing:
            yield f"Shard {', '.join(missing)} of the run in {name} is missing{hint}."
        elif (found := sum(count for _, _, count in members)) != first.tests_in_all:
            yield f"The shards hold {found} tests, but {first.tests_in_all} were selected."

"""Joining the results of several jobs, and checking that together they are whole."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from mlassay.records import Results, Shard

_NAMED = 5


def merge_results(parts: Mapping[str, Results]) -> Results:
    """Merge results by their files' names. Whatever is missing or doubled makes them incomplete."""
    problems = [f"{name}: {part.incomplete}" for name, part in parts.items() if part.incomplete]
    problems += _shard_problems(parts)
    records = [record for part in parts.values() for record in part.records]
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
        warnings=list(dict.fromkeys(text for part in parts.values() for text in part.warnings)),
        records=records,
    )


def _shard_problems(parts: Mapping[str, Results]) -> Iterator[str]:
    """Shards that split other tests, or split them differently, have another plan."""
    plans: dict[str, list[tuple[str, Shard, int]]] = defaultdict(list)
    for name, part in parts.items():
        if part.shard:
            plans[part.shard.plan].append((name, part.shard, len(part.records)))
    for members in plans.values():
        name, first, _ = members[0]
        present = {shard.index for _, shard, _ in members}
        hint = "; shards need the same tests and --durations-file" if len(plans) > 1 else ""
        missing = [f"{i}/{first.count}" for i in range(1, first.count + 1) if i not in present]
        if missing:
            yield f"Shard {', '.join(missing)} of the run in {name} is missing{hint}."
        elif (found := sum(count for _, _, count in members)) != first.tests_in_all:
            yield f"The shards hold {found} tests, but {first.tests_in_all} were selected."

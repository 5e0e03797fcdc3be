"""The rows of one or more results, numbered alike everywhere in a report; and as Markdown and CSV."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline import formatting
from pipeline.results import cells, recommendation
from pipeline.results.records import Result, Row
from pipeline.system import environment


@dataclass(frozen=True)
class Entry:
    number: int
    run: int | None
    """Which result it is from, where there are several."""
    result: Result
    row: Row
    place: str | None

    @property
    def name(self) -> str:
        return self.row.id + " (tuned)" * self.row.tuned + f" (run {self.run})" * bool(self.run)


def entries(results: list[Result]) -> list[Entry]:
    found: list[Entry] = []
    for run, result in enumerate(results, start=1):
        for row, place in zip(result.rows, cells.places(result.rows), strict=True):
            found.append(Entry(len(found) + 1, run if len(results) > 1 else None, result, row, place))
    return found


def verdicts(results: list[Result]) -> list[str]:
    """What to ship. Of several runs on the same images and machine, the best of all comes first."""
    own = [(result.ship or {}).get("sentence") or _untimed(result) for result in results]
    if len(results) == 1:
        return own
    lines = [f"Run {run}: {sentence}" for run, sentence in enumerate(own, start=1)]
    alike = {(result.data["fingerprint"], str(environment.machine(result.environment))) for result in results}
    fit = [e for e in entries(results) if e.row.images_per_s and recommendation.may_ship(e.result, e.row)]
    if len(alike) > 1 or not fit:
        return lines
    kind = recommendation.throughput_of([each.row for each in fit])
    best = max(fit, key=lambda each: getattr(each.row, kind))
    return [
        f"Of all the runs, {best.name} has the most throughput: "
        f"{formatting.figure(getattr(best.row, kind))} images/s, with its accuracy {best.row.verdict}. "
        "Runs take no turns with one another, so a small lead may be noise.",
        *lines,
    ]


def _untimed(result: Result) -> str:
    counts = [
        (sum(row.verdict == name for row in result.ran), name) for name in ("kept", "undecided", "lost")
    ]
    judged = ", ".join(f"{count} {name}" for count, name in counts if count)
    return f"Nothing was timed, so no file is named to ship. Accuracy: {judged or 'no reference ran'}."


COLUMNS: dict[str, Callable[[Entry], str | None]] = {
    "top-1": lambda each: formatting.percent(each.row.top1),
    "change, points": lambda each: cells.top1_change(each.row),
    "McNemar p": lambda each: cells.p_value(each.row),
    "labels changed": lambda each: (
        f"{each.row.comparison['labels_changed']:,}" if each.row.comparison else None
    ),
    "p50 ms": lambda each: formatting.figure((each.row.latency_ms or {}).get("p50")),
    "engine img/s": lambda each: formatting.figure(each.row.images_per_s),
    "speed-up": lambda each: formatting.times(each.row.speedup),
    "rank": lambda each: each.place,
    "fed img/s": lambda each: formatting.figure(each.row.fed_images_per_s),
    "file": lambda each: formatting.size(each.row.artifact["bytes"]) if each.row.artifact else None,
}


def columns_for(shown: list[Entry]) -> dict[str, Callable[[Entry], str | None]]:
    return {header: value for header, value in COLUMNS.items() if any(map(value, shown))}


def markdown(results: list[Result]) -> str:
    return "\n\n".join([*map(escaped, verdicts(results)), markdown_table(results)]) + "\n"


def markdown_table(results: list[Result]) -> str:
    """With the reason for each row that is not kept."""
    every = entries(results)
    ran = [each for each in every if each.row.status == "ok"]
    columns = columns_for(ran)
    table = [["row", "verdict", *columns], ["---", "---", *["---:"] * len(columns)]]
    for each in ran:
        figures = (escaped(value(each) or "") for value in columns.values())
        table.append([escaped(each.name), escaped(each.row.verdict or ""), *figures])
    remarks = [
        f"- {escaped(f'{each.name} is {each.row.verdict or each.row.status}. {reason}')}"
        for each in every
        if each.row.verdict != "kept" and (reason := each.row.reason or each.row.verdict_reason)
    ]
    blocks = "\n".join(f"| {' | '.join(line)} |" for line in table), "\n".join(remarks)
    return "\n\n".join(filter(None, blocks))


def escaped(text: str) -> str:
    """Entities, since a backslash does not stop a forge from making links and mentions."""
    risky = r"[\\`*<>|&~@#$!]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|:(?=\w|//)|(?<=www)\."
    return re.sub(risky, lambda found: f"&#{ord(found[0])};", formatting.printable(text))


_PLAIN_FIELDS = (
    *(
        "id",
        "engine",
        "device",
        "precision",
        "batch_size",
        "feed",
        "tuned",
        "status",
        "reason",
        "hardware",
        "images",
    ),
    *("verdict", "verdict_reason", "top1", "top5", "balanced_top1", "loss", "agreement"),
    *("images_per_s", "fed_images_per_s", "peak_memory_mb"),
)


def comma_separated(results: list[Result]) -> str:
    """In the JSON's units, with nothing rounded."""
    text = io.StringIO()
    records = list(map(_record, entries(results)))
    table = csv.DictWriter(text, records[0] if records else _PLAIN_FIELDS, lineterminator="\n")
    table.writeheader()
    for record in records:
        table.writerow(
            {
                k: formatting.cell(formatting.printable(v)) if isinstance(v, str) else v
                for k, v in record.items()
            }
        )
    return text.getvalue()


def _record(entry: Entry) -> dict[str, Any]:
    row = entry.row
    record = {"run": entry.run or 1} | {name: getattr(row, name) for name in _PLAIN_FIELDS}
    record |= {f"latency_{name}_ms": (row.latency_ms or {}).get(name) for name in ("p50", "p90", "p99")}
    record |= {
        name: (row.comparison or {}).get(name) for name in ("labels_changed", "mcnemar_p", "images_to_decide")
    }
    spans = {"top1_change": (row.comparison, "top1_change"), "speedup": (row.speedup, "ratio")}
    for name, (found, key) in (spans | {"fed_speedup": (row.fed_speedup, "ratio")}).items():
        low, high = (found or {}).get("interval") or (None, None)
        record |= {name: (found or {}).get(key), f"{name}_low": low, f"{name}_high": high}
    return record

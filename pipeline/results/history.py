"""What a bundle's stored results say about one of its files."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from pipeline.engines.base import RunConfig
from pipeline.results.records import Result, Row


class Evidence(NamedTuple):
    result: Result
    rows: list[Row]
    """The rows of `result` that ran the file in the precision that was asked about, on any engine."""

    def lost_row(self, engine: str) -> Row | None:
        """Return a row in which the file lost accuracy on this engine."""
        return next((row for row in self.rows if row.engine == engine and row.verdict == "lost"), None)


def best_evidence(
    results: Iterable[Result], config: RunConfig, digests: Collection[str], feed: str | None = None
) -> Evidence | None:
    """Return the newest result that is conclusive about a file on this engine, or else the newest at all.

    `results` come newest first, and `digests` identify the file. Conclusive results come first so that
    a later quick run on a few images cannot hide a loss of accuracy. With a `feed`, only rows with that
    feed on the configuration's device count.
    """
    newest = None
    for result in results:
        rows = [
            row
            for row in result.ran
            if row.precision == config.precision and row.artifact and row.artifact["sha256"] in digests
        ]
        if feed:
            rows = [row for row in rows if row.feed == feed and row.device == str(config.device)]
        if any(row.engine == config.engine and row.verdict in ("kept", "lost") for row in rows):
            return Evidence(result, rows)
        if rows and newest is None:
            newest = Evidence(result, rows)
    return newest

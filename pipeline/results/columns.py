"""A row's figures as table cells."""

from pipeline.formatting import points
from pipeline.results.records import Row


def top1_change(row: Row) -> str | None:
    found = row.comparison
    return points(found["top1_change"], found["interval"]) if found and found["interval"] else None


def p_value(row: Row) -> str | None:
    value = (row.comparison or {}).get("mcnemar_p")
    return None if value is None else "<0.001" if value < 0.001 else f"{value:.3f}"


def places(rows: list[Row]) -> list[str | None]:
    """Each row's rank by the engine's speed. One that is tied with a rank's first shares it, as `2=`."""
    ranked = sorted((row for row in rows if row.images_per_s), key=lambda row: -(row.images_per_s or 0))
    firsts: list[int] = []
    for place, row in enumerate(ranked):
        first = ranked[firsts[-1]] if firsts else None
        is_tied = first and first.id in (row.tied_with or ()) and row.id in (first.tied_with or ())
        firsts.append(firsts[-1] if is_tied else place)
    named = {
        id(row): f"{at + 1}{'=' * (firsts.count(at) > 1)}" for row, at in zip(ranked, firsts, strict=True)
    }
    return [named.get(id(row)) for row in rows]

"""An audit's findings as CSV, with a line for each image of each finding."""

from pipeline import formatting
from stages.audit.records import Audit

_HEADINGS = ("finding", "group", "image", "split", "label", "suggested", "score", "remark")


def render(audit: Audit) -> str:
    lines: list[tuple[object, ...]] = [_HEADINGS]
    for suspect in audit.suspected_labels:
        about = (suspect.image, suspect.split, suspect.label, suspect.suggested)
        lines.append(("suspected label", None, *about, round(suspect.score, 4), None))
    for number, group in enumerate(audit.duplicates, start=1):
        finding = "exact duplicate" if group.exact else "near duplicate"
        for image, split, label in zip(group.images, group.splits, group.labels, strict=True):
            lines.append((finding, number, image, split, label, None, None, ", ".join(group.faults())))
    for file in audit.unreadable:
        lines.append(("unreadable", None, file.image, None, None, None, None, file.error))
    return formatting.comma_separated(lines)

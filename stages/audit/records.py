"""What an audit finds. Docstrings become descriptions in docs/schema.json."""

from dataclasses import dataclass

from pipeline import formatting


@dataclass(frozen=True)
class SuspectedLabel:
    image: str
    """Its path, or SPLIT/INDEX if it is not a file."""
    label: str
    suggested: str
    score: float
    """From 0 to 1. Above 0.5, the suggested class is likelier than the label."""
    split: str


@dataclass(frozen=True)
class Duplicates:
    images: list[str]
    exact: bool
    """Whether all of them have the same pixels."""
    labels: list[str | None]
    """Of each image. Null if it has none."""
    splits: list[str]
    """Of each image."""

    @property
    def crosses_splits(self) -> bool:
        return len(set(self.splits)) > 1

    @property
    def has_different_labels(self) -> bool:
        return len(set(self.labels) - {None}) > 1

    def faults(self) -> list[str]:
        applies = {"crosses splits": self.crosses_splits, "different labels": self.has_different_labels}
        return [fault for fault, is_true in applies.items() if is_true]


@dataclass(frozen=True)
class Unreadable:
    image: str
    error: str


@dataclass(frozen=True)
class Audit:
    source: str
    images: int
    """How many were checked."""
    backbone: str | None
    """Null if the labels were not checked."""
    suspected_labels: list[SuspectedLabel]
    """The most suspect first."""
    duplicates: list[Duplicates]
    """Those that cross splits first, and then those with different labels."""
    unreadable: list[Unreadable]
    csv: str
    """The absolute path of the table."""
    page: str
    """The absolute path of the page of pictures."""
    leaking_groups: list[str]
    """The values of the group column that have images in more than one split."""

    def summary(self) -> list[str]:
        """Return a sentence for each kind of finding."""
        exact = sum(group.exact for group in self.duplicates)
        crossing = sum(group.crosses_splits for group in self.duplicates)
        conflicting = sum(group.has_different_labels for group in self.duplicates)
        sentences = ["No duplicates were found."]
        if self.duplicates:
            sentences = [
                f"{len(self.duplicates):,} group(s) of duplicates: {exact:,} exact, and "
                f"{len(self.duplicates) - exact:,} near."
            ]
        if crossing:
            sentences.append(f"Data leakage: {crossing:,} of them cross splits. Keep each in one split.")
        if conflicting:
            sentences.append(f"{conflicting:,} of them carry different labels.")
        if self.leaking_groups:
            sentences.append(
                f"Data leakage: {len(self.leaking_groups):,} subject(s) are in more than one split: "
                f"{formatting.some_of(self.leaking_groups)}."
            )
        if self.backbone is None:
            sentences.append("The labels were not checked.")
        elif self.suspected_labels:
            sentences.append(
                f"{len(self.suspected_labels):,} label(s) may be wrong. Look before you change any."
            )
        else:
            sentences.append("No label looks wrong.")
        if self.unreadable:
            sentences.append(f"{len(self.unreadable):,} file(s) cannot be read, and were left out.")
        return sentences

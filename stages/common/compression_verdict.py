"""What the test set has said of a compressed model."""

from pipeline import events
from pipeline.bundle.compression import COMPRESSED, ORIGINAL
from pipeline.bundle.store import Bundle
from pipeline.results import result_files


def advice_if_lost(bundle: Bundle) -> str | None:
    """Return what to do if it lost accuracy in every row of the newest result that gave any a verdict."""
    if not bundle.manifest.compression:
        return None
    for stored in result_files.all_in(bundle):
        verdicts = {row.verdict for row in stored.result.ran if row.model == COMPRESSED}
        if verdicts == {"lost"}:
            return f"Use the original, {bundle.path / ORIGINAL}, or compress it again with more images."
        if verdicts & {"kept", "lost"}:
            return None
    return None


def warn_if_lost(bundle: Bundle) -> None:
    advice = advice_if_lost(bundle)
    if advice:
        events.warn(f"This compressed model lost accuracy on the test set. {advice}")

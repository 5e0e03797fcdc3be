"""`pipe report`: results as one HTML file that needs nothing else, or as a table in Markdown or CSV."""

from collections.abc import Sequence
from pathlib import Path

from pipeline import events
from pipeline.bundle.manifest import Provenance
from pipeline.errors import require_choice
from pipeline.results.result_files import REPORT, Stored
from stages.common import outputs
from stages.report import tables

HTML, MARKDOWN, CSV = FORMATS = ("html", "md", "csv")


def format_for(name: str | None, save: Path | None) -> str:
    """Return the format that --format names, or else the one that --save's suffix implies, or else HTML."""
    if name:
        require_choice("--format", name.lower(), FORMATS)
        return name.lower()
    suffix = save.suffix.lower().removeprefix(".") if save else ""
    return suffix if suffix in FORMATS else HTML


def render(stored: Sequence[Stored], layout: str = HTML) -> str:
    results = [saved.result for saved in stored]
    if len({result.data["fingerprint"] for result in results}) > 1:
        events.warn("These results have different test images, so their accuracies cannot be compared.")
    if layout == HTML:
        from stages.report import page

        return page.render(stored)
    return tables.markdown(results) if layout == MARKDOWN else tables.comma_separated(results)


def write(stored: Sequence[Stored], layout: str = HTML, save: Path | None = None) -> Path:
    """Write the report. With no `save` it goes into the first result's bundle, or else beside that result."""
    text = render(stored, layout)
    bundle = stored[0].bundle
    if save is None and bundle:
        with bundle.writing(REPORT, Provenance()) as (temporary, _):
            temporary.write_text(text, encoding="utf-8")
        return bundle.path / REPORT
    save = save or stored[0].path.with_suffix(f".{layout}")
    outputs.require_replaceable(save, "--save", [saved.path for saved in stored])
    outputs.write_text(save, text)
    return save

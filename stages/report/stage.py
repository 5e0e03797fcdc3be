"""`pipe report`: results as one HTML file that needs nothing else, or as a table in Markdown or CSV."""

from collections.abc import Sequence
from pathlib import Path

from pipeline import events, files
from pipeline.bundle.manifest import Provenance
from pipeline.errors import BadInput, require_choice
from pipeline.results.result_files import REPORT, Stored
from stages.report import tables

HTML, MARKDOWN, CSV = FORMATS = ("html", "md", "csv")


def format_for(name: str | None, save: Path | None) -> str:
    suffix = save.suffix.lower().removeprefix(".") if save else ""
    chosen = name.lower() if name else suffix if suffix in FORMATS else HTML
    require_choice("--format", chosen, FORMATS)
    return chosen


def render(found: Sequence[Stored], layout: str = HTML) -> str:
    results = [each.result for each in found]
    if len({result.data["fingerprint"] for result in results}) > 1:
        events.warn("These results were scored on different images, so their accuracies cannot be compared.")
    if layout == HTML:
        from stages.report import page

        return page.render(found)
    return tables.markdown(results) if layout == MARKDOWN else tables.comma_separated(results)


def write(found: Sequence[Stored], layout: str = HTML, save: Path | None = None) -> Path:
    """With no `save`, a page goes into the first result's bundle, or else beside that result."""
    text, bundle = render(found, layout), found[0].bundle
    if save is None and bundle:
        with bundle.writing(REPORT, Provenance()) as (temporary, _):
            temporary.write_text(text, encoding="utf-8")
        return bundle.path / REPORT
    save = save or found[0].path.with_suffix(f".{layout}")
    if any(save.exists() and save.samefile(each.path) for each in found):
        raise BadInput(f"{save} is one of the results. Give --save another name.")
    files.write_bytes(save, text.encode())
    return save

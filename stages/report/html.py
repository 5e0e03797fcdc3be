"""Renders the pages in `templates`, with all of the user's text escaped."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from pipeline import formatting
from pipeline.results.columns import VERDICT_WORDS


def render(template: str, **variables: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else formatting.printable(value),
    )
    templates.filters["figure"] = formatting.figure
    templates.globals["verdict_words"] = VERDICT_WORDS
    return templates.get_template(template).render(variables)

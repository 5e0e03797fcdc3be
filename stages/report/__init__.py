"""`pipe report`: results as one HTML file that needs nothing else, or as a table in Markdown or CSV."""

from stages.report.stage import CSV, FORMATS, HTML, MARKDOWN, format_for, render, write

__all__ = ["CSV", "FORMATS", "HTML", "MARKDOWN", "format_for", "render", "write"]

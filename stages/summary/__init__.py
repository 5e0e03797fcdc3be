"""`pipe summary`: a model's layers, shapes, parameters and multiply-adds."""

from stages.summary.options import SummaryOptions
from stages.summary.stage import Summary, summary

__all__ = ["Summary", "SummaryOptions", "summary"]

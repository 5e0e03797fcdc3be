"""`pipe compress`: searches for the fastest model that keeps the accuracy budget.

In reading order:

    stage           the entry point
    output          the new bundle's folder, and the search's files inside it
    images          which images fit a cheap model, and which choose among them
    baseline        the original, running in the configuration of the search
    search          the order in which models are tried, within the time limit
    cheap_models    what is tried: smaller_inputs and students
    fitting         a new head for one; distillation trains all of it
    trial           exports one, runs it on the validation images, and times it

The statistics are in pipeline/compress/selection.py, and a cascade runs in pipeline/engines/cascade.py.
"""

from stages.compress.options import CompressOptions
from stages.compress.records import Candidate, Findings

__all__ = ["Candidate", "CompressOptions", "Findings"]

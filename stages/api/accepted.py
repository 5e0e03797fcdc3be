"""The options that each function of the API accepts as keywords."""

from stages.common.declarations import Group, options_of
from stages.common.options import BuildOptions, DataOptions, RowFilter, RunOptions, Timing, TuneOptions
from stages.compare.options import Limits
from stages.load.options import LoadOptions
from stages.pack.options import PACK_OPTIONS
from stages.train.options import TrainOptions

LOAD = options_of(LoadOptions)
TRAIN = options_of(TrainOptions).without("log_every")
EXPORT = (
    LOAD
    | options_of(DataOptions, RunOptions).only("skip_bad", "precision", "input_type")
    | options_of(BuildOptions).without_group(Group.TENSORRT)
)
BUILD = EXPORT | options_of(RunOptions).only("device", "batch_size") | options_of(BuildOptions)
PACK = BUILD | PACK_OPTIONS
_RUN = BUILD | options_of(DataOptions, RunOptions)
TUNE = _RUN | options_of(TuneOptions)
EVALUATE = _RUN | options_of(RowFilter).without("strict")
BENCHMARK = EVALUATE | options_of(RowFilter, Timing)
COMPARE = options_of(Limits)

BY_TYPED_DICT = {
    "LoadKeywords": LOAD,
    "TrainKeywords": TRAIN,
    "ExportKeywords": EXPORT,
    "BuildKeywords": BUILD,
    "PackKeywords": PACK,
    "TuneKeywords": TUNE,
    "EvaluateKeywords": EVALUATE,
    "BenchmarkKeywords": BENCHMARK,
    "CompareKeywords": COMPARE,
}
"""The classes of keywords.py, which `make keywords` generates from these."""

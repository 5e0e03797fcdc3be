"""The options that each function of the API accepts as keywords."""

from stages.audit.options import AuditOptions
from stages.common.declarations import Group, options_of
from stages.common.options import (
    FEATURES,
    BuildOptions,
    DataOptions,
    RowFilter,
    RunOptions,
    Timing,
    TuneOptions,
)
from stages.compare.options import Limits
from stages.compress.options import COMPRESS_OPTIONS
from stages.load.options import LoadOptions
from stages.pack.options import PACK_OPTIONS
from stages.threshold.options import ThresholdOptions
from stages.train.options import TrainOptions

LOAD = options_of(LoadOptions)
TRAIN = options_of(TrainOptions).without("log_every")
_MAKING = (
    LOAD
    | options_of(DataOptions, RunOptions).only("skip_bad", "precision", "input_type")
    | options_of(BuildOptions).without_group(Group.TENSORRT)
)
EXPORT = _MAKING | FEATURES
BUILD = EXPORT | options_of(RunOptions).only("device", "batch_size") | options_of(BuildOptions)
PACK = BUILD.without("features") | PACK_OPTIONS
_RUN = BUILD.without("features") | options_of(DataOptions, RunOptions)
TUNE = _RUN | options_of(TuneOptions)
EVALUATE = _RUN | options_of(RowFilter).without("strict")
BENCHMARK = EVALUATE | options_of(RowFilter, Timing)
THRESHOLD = _RUN | options_of(ThresholdOptions)
COMPRESS = LOAD | COMPRESS_OPTIONS
AUDIT = options_of(AuditOptions).without("data")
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
    "ThresholdKeywords": THRESHOLD,
    "CompressKeywords": COMPRESS,
    "AuditKeywords": AUDIT,
    "CompareKeywords": COMPARE,
}
"""The classes of keywords.py, which `make keywords` generates from these."""

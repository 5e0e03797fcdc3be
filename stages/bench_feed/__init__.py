"""`pipe bench-feed`: a training pass and a test pass of each feed, with no model."""

from stages.bench_feed.options import DATALOADER, FeedTrials
from stages.bench_feed.stage import PASSES, FeedSpeed, bench_feed

__all__ = ["DATALOADER", "PASSES", "FeedSpeed", "FeedTrials", "bench_feed"]

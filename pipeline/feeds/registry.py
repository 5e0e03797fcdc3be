"""Feeds by name."""

from pipeline.data.dataset import Dataset
from pipeline.errors import require_choice
from pipeline.feeds.base import Feed
from pipeline.feeds.dali import DaliFeed
from pipeline.feeds.memory import MemoryFeed
from pipeline.feeds.pillow import PillowFeed
from pipeline.feeds.reduced import REDUCED, ReducedFeed
from pipeline.feeds.simd import SimdFeed
from pipeline.images.preprocessing import FLOAT32, Preprocess
from pipeline.system import environment
from pipeline.system.devices import CPU, Device

FEEDS: dict[str, type[Feed]] = {
    "dali": DaliFeed,
    "simd": SimdFeed,
    REDUCED: ReducedFeed,
    "pillow": PillowFeed,
    "memory": MemoryFeed,
}
_MAX_GPU_DECODER_THREADS = 16  # each holds 16 MB on the GPU, and as much in pinned memory


def default_feed() -> str:
    return "dali" if environment.version("dali") else "pillow"


def default_workers(feed: str, device: Device, local_world_size: int = 1) -> int:
    """Return one worker for each of this rank's CPUs, or fewer for DALI on a GPU."""
    cpus = max(environment.usable_cpus() // local_world_size, 1)
    return min(cpus, _MAX_GPU_DECODER_THREADS) if feed == "dali" and device.kind == "cuda" else cpus


def open_feed(
    name: str,
    dataset: Dataset,
    preprocess: Preprocess,
    batch_size: int,
    device: Device = CPU,
    workers: int | None = None,
    input_type: str = FLOAT32,
) -> Feed:
    """Open a feed for an engine on `device`."""
    require_choice("feed", name, FEEDS)
    workers = default_workers(name, device) if workers is None else max(workers, 1)
    FEEDS[name].require()
    feed = FEEDS[name](dataset, preprocess, batch_size, device, workers)
    feed.input_type = input_type
    return feed

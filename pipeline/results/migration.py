"""Brings rows that an earlier release stored up to today's fields."""

from typing import Any

from pipeline.bundle.compression import ORIGINAL
from pipeline.images.preprocessing import FLOAT32, INPUT_TYPES


def upgrade_row(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the row with the fields that it lacks. Those that it has are never changed."""
    return {"model": ORIGINAL, "nhwc": False} | _config_in_id(stored["id"], stored["batch_size"]) | stored


def _config_in_id(row_id: str, batch_size: int) -> dict[str, Any]:
    """The first release stored these settings only in the id, as in `ort-cpu-int8-b4-simd-t2-s2-uint8`."""
    _feed, *suffixes = row_id.partition(f"-b{batch_size}-")[2].split("-")
    counts = {suffix[0]: int(suffix[1:]) for suffix in suffixes if suffix[1:].isdecimal()}
    return {
        "threads": counts.get("t"),
        "streams": counts.get("s", 1),
        "input_type": next((suffix for suffix in suffixes if suffix in INPUT_TYPES), FLOAT32),
        "cuda_graphs": "nographs" not in suffixes,
    }

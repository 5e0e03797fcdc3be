"""The measured trade-off between backbones. It needs no torch."""

from dataclasses import dataclass
from typing import Annotated

from pipeline.schema_hints import AddedLater


@dataclass(frozen=True)
class Trial:
    """Bundles store these field names."""

    backbone: str
    size: tuple[int, int]
    """Height and width."""
    latency_ms: float
    """The median for one image in fp32."""
    engine: str
    """The engine that gave that latency, the lowest."""
    top1: float | None = None
    """Cross-validated on a sample of the training set. Null if it is slower than --max-latency."""
    loss: float | None = None
    """The cross-entropy on the same images."""
    chosen: bool = False
    map: Annotated[float | None, AddedLater] = None
    """In place of top1, for multi-label data."""

    @property
    def size_text(self) -> str:
        height, width = self.size
        return str(height) if height == width else f"{height}x{width}"


def table(trials: list[Trial]) -> list[str]:
    """Return the lines of the trade-off, the fastest first."""
    width = max(len("backbone"), *(len(trial.backbone) for trial in trials))
    metric = "top-1" if all(trial.map is None for trial in trials) else "mAP"
    lines = [f"  {'backbone':<{width}}  {'size':>7}  {'ms':>7}  {'engine':<8}  {metric:>6}  {'loss':>5}"]
    for trial in sorted(trials, key=lambda trial: trial.latency_ms):
        accuracy = trial.map if trial.top1 is None else trial.top1
        scores = "over --max-latency" if accuracy is None else f"{accuracy:6.1%}  {trial.loss:5.3f}"
        speed = f"{trial.latency_ms:7.1f}  {trial.engine:<8}"
        line = f"  {trial.backbone:<{width}}  {trial.size_text:>7}  {speed}  {scores}"
        lines.append(f"{line}  chosen" if trial.chosen else line)
    return lines

"""What `bench` and `eval` find, as it is printed and stored. docs/schema.json gives each field's unit."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from pipeline.engines.base import RunConfig
from pipeline.images.preprocessing import FLOAT32, INPUT_TYPES
from pipeline.measure.accuracy import NO_LABEL
from pipeline.measure.budget import DEFAULT_BUDGET
from pipeline.measure.paired import CorrectMask, Verdict
from pipeline.system.devices import Device

FORMAT = 1


def document(command: str, **fields: Any) -> dict[str, Any]:
    return {"format": FORMAT, "command": command, **fields}


@dataclass
class Row:
    id: str
    engine: str
    device: str
    precision: str
    batch_size: int
    feed: str
    options: dict[str, Any] = field(default_factory=dict)
    tuned: bool = False
    objective: str | None = None
    artifact: dict[str, Any] | None = None
    status: Literal["ok", "skipped", "failed"] = "ok"
    reason: str | None = None
    hardware: str | None = None
    images: int | None = None
    top1: float | None = None
    top5: float | None = None
    balanced_top1: float | None = None
    loss: float | None = None
    agreement: float | None = None
    latency_ms: dict[str, float] | None = None
    timed_batches: int | None = None
    images_per_s: float | None = None
    fed_images_per_s: float | None = None
    peak_memory_mb: float | None = None
    copy_ms: dict[str, float] | None = None
    gpu: dict[str, Any] | None = None
    verdict: Verdict | None = None
    verdict_reason: str | None = None
    comparison: dict[str, Any] | None = None
    speedup: dict[str, Any] | None = None
    fed_speedup: dict[str, Any] | None = None
    tied_with: list[str] | None = None
    rounds: dict[str, list[float]] | None = None
    latency_samples_ms: list[float] | None = None
    feed_wait_share: float | None = None
    top_labels: list[int] | None = None

    @property
    def name(self) -> str:
        return f"{self.engine} {self.precision} on {self.device}"

    @property
    def config(self) -> RunConfig:
        """The one that `of` was given."""
        extras, device = (
            self.id.partition(f"-b{self.batch_size}-")[2].split("-")[1:],
            Device.parse(self.device),
        )
        counts = {each[0]: int(each[1:]) for each in extras if each[1:].isdecimal()}
        input_type = next((each for each in extras if each in INPUT_TYPES), FLOAT32)
        shape = self.batch_size, counts.get("t"), counts.get("s", 1), input_type
        return RunConfig(self.engine, device, self.precision, *shape, "nographs" not in extras)

    @property
    def setting(self) -> RunConfig:
        """The released name of `config`."""
        return self.config

    @classmethod
    def of(cls, config: RunConfig, feed: str) -> "Row":
        device = str(config.device)
        parts = [config.engine, device, config.precision, f"b{config.batch_size}", feed]
        parts += [f"t{config.threads}"] if config.threads else []
        parts += [f"s{config.streams}"] if config.streams > 1 else []
        parts += [config.input_type] if config.input_type != FLOAT32 else []
        parts += ["nographs"] if config.device.kind == "cuda" and not config.cuda_graphs else []
        return cls("-".join(parts), config.engine, device, config.precision, config.batch_size, feed)


@dataclass
class Result:
    command: str
    bundle: str
    created: str
    environment: dict[str, Any]
    data: dict[str, Any]
    reference: str | None
    rows: list[Row]
    notes: list[str]
    keep_accuracy: float = DEFAULT_BUDGET
    strict: bool = False
    ship: dict[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        return document(**asdict(self))

    @property
    def ran(self) -> list[Row]:
        return [row for row in self.rows if row.status == "ok"]

    def row(self, name: str | None) -> Row | None:
        return next((row for row in self.rows if row.id == name), None)

    def is_plain(self, row: Row) -> bool:
        """Whether it runs as the reference does, but perhaps for its batch size and feed."""
        reference = self.row(self.reference)
        engine, device = (reference.engine, reference.device) if reference else ("torch", row.device)
        is_alike = (row.engine, row.device, row.precision) == (engine, device, "fp32")
        return row is reference or (is_alike and (engine == "torch" or not row.tuned))

    def label(self, index: int) -> str:
        names = self.data.get("labels")
        return "not finite" if index == NO_LABEL else str(names[index] if names else index)

    def marks(self, row: Row) -> CorrectMask | None:
        """For each image, whether the row got it right."""
        targets = self.data.get("targets")
        return np.equal(row.top_labels, targets) if targets and row.top_labels else None

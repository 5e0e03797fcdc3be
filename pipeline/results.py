"""What `bench` and `eval` find, as it is printed and stored. docs/schema.json gives each field's unit."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from pipeline.engines import Setting
from pipeline.preprocess import FLOAT32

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
    top_labels: list[int] | None = None

    @classmethod
    def of(cls, setting: Setting, feed: str) -> "Row":
        device = str(setting.device)
        parts = [setting.engine, device, setting.precision, f"b{setting.batch_size}", feed]
        parts += [f"t{setting.threads}"] if setting.threads else []
        parts += [f"s{setting.streams}"] if setting.streams > 1 else []
        parts += [setting.input_type] if setting.input_type != FLOAT32 else []
        return cls("-".join(parts), setting.engine, device, setting.precision, setting.batch_size, feed)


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

    def to_json(self) -> dict[str, Any]:
        return document(**asdict(self))

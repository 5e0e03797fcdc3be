"""The fastest way to run a bundle's model on one machine, as `pipe tune` found it and the bundle keeps it."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from pipeline import events, files
from pipeline.bundle.manifest import FORMAT, Provenance, now
from pipeline.bundle.store import Bundle
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES
from pipeline.precisions.registry import PRECISIONS
from pipeline.system import environment
from pipeline.system.devices import Device

THROUGHPUT, LATENCY = OBJECTIVES = ("throughput", "latency")
_SETTING = ("engine", "device", "precision", "batch_size", "threads", "streams", "input_type", "cuda_graphs")


@dataclass(frozen=True)
class Tuning:
    objective: str
    config: RunConfig
    feed: str
    file: str
    """The file that it runs, by its name in the bundle."""
    fed_images_per_s: float
    latency_ms: dict[str, float]
    startup_s: float
    judgement: dict[str, Any] | None
    """None in fp32."""
    request: dict[str, Any]
    """The limits that it was found under."""
    trials: list[dict[str, Any]]
    created: str = field(default_factory=now)

    def to_json(self) -> dict[str, Any]:
        document = asdict(self)
        config = document.pop("config") | {"device": str(self.config.device)}
        return {name: config[name] for name in _SETTING} | document

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Tuning":
        fields: dict[str, Any] = document | {"device": Device.parse(document["device"])}
        return cls(
            config=RunConfig(**{name: fields[name] for name in _SETTING}), **files.known_fields(cls, fields)
        )


def store(bundle: Bundle, tuning: Tuning) -> None:
    with bundle.writing(_name(tuning.objective), _made_from(bundle, tuning)) as (temporary, _):
        temporary.write_text(files.to_json({"format": FORMAT} | tuning.to_json()), encoding="utf-8")


def stored(bundle: Bundle) -> list[Tuning]:
    """This machine's, the newest first, whether or not they are current."""
    recorded = [name for name in map(_name, OBJECTIVES) if name in bundle.manifest.files]
    names = list(filter(bundle.is_intact, recorded))
    for name in (name for name in recorded if name not in names):
        events.warn(f"{bundle.path / name} is missing or damaged. `pipe tune` makes it again.")
    found = [Tuning.from_json(json.loads((bundle.path / name).read_bytes())) for name in names]
    return sorted(found, key=lambda tuning: tuning.created, reverse=True)


def is_current(bundle: Bundle, tuning: Tuning) -> bool:
    """Whether the model, its preprocessing and the engine's version are the ones that were tuned."""
    name = _name(tuning.objective)
    is_known = (
        tuning.config.engine in ENGINES and tuning.config.precision in PRECISIONS
    )  # a plug-in may be gone
    if not is_known or not bundle.is_current(name, _settings(bundle)):
        return False
    library = ENGINES[tuning.config.engine].library
    tuned_with = bundle.manifest.files[name].made_from.tools
    return library is None or tuned_with.get(library) == environment.version(library)


def _settings(bundle: Bundle) -> dict[str, Any]:
    return {"preprocess": asdict(bundle.preprocess)}


def _made_from(bundle: Bundle, tuning: Tuning) -> Provenance:
    library = ENGINES[tuning.config.engine].library
    tools = environment.versions(library) if library else environment.versions()
    return Provenance(bundle.hashes(bundle.manifest.model_file, tuning.file), _settings(bundle), tools)


def _name(objective: str) -> str:
    machine = json.dumps(environment.machine())
    return f"tuning/{objective}-{hashlib.sha256(machine.encode()).hexdigest()[:8]}.json"

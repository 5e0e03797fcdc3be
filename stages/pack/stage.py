"""`pipe pack`: what production needs, and nothing else."""

from dataclasses import asdict, dataclass
from pathlib import Path

from pipeline import files
from pipeline.bundle import workspace
from pipeline.errors import CheckFailed
from pipeline.formatting import printable
from pipeline.results import records
from stages.common.context import Job
from stages.common.exporter import Exporter, budget_error
from stages.pack import card, folder, standalone, triton
from stages.pack.choice import Choice, choose, loss_among
from stages.pack.options import TRITON, PackOptions


@dataclass(frozen=True)
class Pack:
    target: str
    path: Path
    files: list[str]
    engine: str
    device: str
    precision: str
    input_type: str
    measured: list[str]
    """The ids of the rows in the model card that ran this file."""


def pack(job: Job, options: PackOptions) -> tuple[Pack, CheckFailed | None]:
    """A file that was named is packed even if it lost accuracy. The card and the error then say so."""
    bundle, exporter = job.bundle, Exporter(job)
    path = options.destination.out or workspace.ARTIFACTS / f"{bundle.path.name}-{options.target}"
    folder.require_free(path)
    choice = choose(exporter, options)
    config = choice.config
    # A line for each class, whatever its name holds.
    labels = "".join(
        f"{printable(' '.join(bundle.label(index).splitlines()))}\n"
        for index in range(bundle.manifest.architecture.classes)
    )
    runs_as = {
        "engine": config.engine,
        "device": config.device.kind,
        "precision": config.precision,
        "input_type": config.input_type,
    }
    index = records.document("pack", target=options.target, **runs_as, batch_size=config.batch_size)
    index |= {"sha256": choice.onnx.sha256, "preprocess": asdict(bundle.preprocess)}
    if options.target == TRITON:
        names, ready = (
            triton.Names.of(bundle),
            triton.ready_plan(exporter, config) if options.with_plan else None,
        )
        index["plan"] = ready and {
            key: ready.details[key] for key in ("gpu", "compute_capability", "version", "platform")
        }
        contents = triton.contents(bundle, choice, names, labels, ready)
        contents["README.md"] = card.write(bundle, choice, names, index["plan"])
    else:
        index |= standalone.engine_fields(config)
        contents = standalone.contents(choice, labels) | {"README.md": card.write(bundle, choice, None, None)}
    listed = sorted([*contents, folder.INDEX])
    contents[folder.INDEX] = files.to_json(index | {"files": listed})
    folder.write(path, contents, overwrite=options.destination.overwrite)
    made = Pack(options.target, path.absolute(), listed, **runs_as, measured=[row.id for row in choice.rows])
    return made, _loss(choice)


def _loss(choice: Choice) -> CheckFailed | None:
    if row := loss_among(choice.rows, choice.config.engine):
        return CheckFailed(
            f"The packed model lost accuracy as {row.id}. {row.verdict_reason} Pack another --precision."
        )
    return budget_error([choice.onnx])

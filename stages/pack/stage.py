"""`pipe pack`: what production needs, and nothing else."""

from dataclasses import asdict, dataclass
from pathlib import Path

from pipeline import files
from pipeline.bundle import workspace
from pipeline.engines.base import TRITON
from pipeline.engines.registry import ENGINES
from pipeline.errors import CheckFailed
from pipeline.formatting import printable
from pipeline.results import records
from stages.common.artifacts import budget_error
from stages.common.context import Context
from stages.pack import card, folder, standalone, triton
from stages.pack.choice import Choice, choose
from stages.pack.options import PackOptions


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


def pack(context: Context, options: PackOptions) -> tuple[Pack, CheckFailed | None]:
    """A file that was named is packed even if it lost accuracy. The card and the error then say so."""
    bundle = context.bundle
    path = options.destination.out or workspace.ARTIFACTS / f"{bundle.path.name}-{options.target}"
    folder.require_free(path)
    choice = choose(context, options)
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
            triton.ready_plan(context, config) if options.with_plan else None,
        )
        index["plan"] = ready and {
            key: ready.details[key] for key in ("gpu", "compute_capability", "version", "platform")
        }
        contents = triton.contents(bundle, choice, names, labels, ready)
        contents["README.md"] = card.write(bundle, choice, names, index["plan"])
    else:
        index |= ENGINES[config.engine].pack_settings(config)
        contents = standalone.contents(choice, labels) | {"README.md": card.write(bundle, choice, None, None)}
    listed = sorted([*contents, folder.INDEX])
    contents[folder.INDEX] = files.to_json(index | {"files": listed})
    folder.write(path, contents, overwrite=options.destination.overwrite)
    made = Pack(options.target, path.absolute(), listed, **runs_as, measured=[row.id for row in choice.rows])
    return made, _loss(choice)


def _loss(choice: Choice) -> CheckFailed | None:
    row = choice.evidence.lost_row(choice.config.engine) if choice.evidence else None
    if row:
        return CheckFailed(
            f"The packed model lost accuracy as {row.id}. {row.verdict_reason} Pack another --precision."
        )
    return budget_error([choice.onnx])

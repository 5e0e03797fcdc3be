"""Which file goes into a pack, and what was measured of it."""

from dataclasses import dataclass

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.engines.base import DEFAULT_BATCH_SIZE, TRITON, RunConfig
from pipeline.engines.registry import ENGINES, onnx_variant, require_supported
from pipeline.precisions.registry import PRECISIONS
from pipeline.results import recommendation, result_files
from pipeline.results.history import Evidence, best_evidence
from pipeline.results.records import Result, Row
from pipeline.results.tuning import THROUGHPUT
from pipeline.system.devices import Device
from stages.common.artifacts import Artifact
from stages.common.context import Context
from stages.pack.options import PackOptions, devices_for, engines_for


@dataclass(frozen=True)
class Choice:
    config: RunConfig
    onnx: Artifact
    evidence: Evidence | None
    """What was measured of this file, if anything."""

    @property
    def rows(self) -> list[Row]:
        return self.evidence.rows if self.evidence else []


def choose(context: Context, options: PackOptions) -> Choice:
    bundle, wanted = context.bundle, _wanted(options)
    results = [each.result for each in result_files.all_in(bundle)]
    config = _to_ship(bundle, results, options, wanted) or wanted
    require_supported(config)
    onnx = context.artifacts.onnx(onnx_variant(config))
    digests = bundle.manifest.files[onnx_variant(config).file].digests
    plan_digests = [
        record.sha256
        for name, record in bundle.manifest.files.items()
        if name.startswith("engines/") and set(digests) & set(record.made_from.inputs.values())
    ]
    evidence = best_evidence(results, config, digests + plan_digests)
    if evidence:
        return Choice(config, onnx, evidence)
    events.warn(
        f"{onnx.path.name} has not been scored, and the model card says so. To score it, run `pipe bench "
        f"--engine {config.engine} --precision {config.precision} --data FOLDER`."
    )
    return Choice(config, onnx, None)


def _has_lost(results: list[Result], row: Row) -> bool:
    """Whether another result showed a loss of accuracy for the file that this inconclusive row ran."""
    if row.verdict == "kept" or row.artifact is None:
        return False
    evidence = best_evidence(results, row.config, [row.artifact["sha256"]])
    return bool(evidence and evidence.lost_row(row.engine))


def _wanted(options: PackOptions) -> RunConfig:
    """What was named, and for the rest what needs no proof."""
    named = options.running
    engines = engines_for(options.target)
    on_named_device = [
        name for name in engines if set(named.devices) <= set(ENGINES[name].packs[options.target].devices)
    ]
    engine = (on_named_device or engines)[0]
    return named.config(engine, Device.parse(devices_for(options.target)[0]))


def _to_ship(
    bundle: Bundle, results: list[Result], options: PackOptions, wanted: RunConfig
) -> RunConfig | None:
    """The best of the rows that this target can run, in the newest result that timed any."""
    named, objective = options.running, options.objective or THROUGHPUT
    if named.precisions:
        return None
    # A server's device is seldom this machine's, so a row here does not choose it.
    engines = [wanted.engine] if named.engines or options.target == TRITON else engines_for(options.target)
    kinds = [wanted.device.kind] if named.devices or options.target == TRITON else devices_for(options.target)

    def suits(row: Row) -> bool:
        config = row.config
        is_as_named = config.input_type in (named.input_types or [config.input_type])
        is_known = config.precision in PRECISIONS  # a plug-in may be gone
        return is_known and config.engine in engines and config.device.kind in kinds and is_as_named

    for result in results:
        timed = [
            row for row in result.ran if row.rounds and suits(row) and result_files.is_current(bundle, row)
        ]
        fit = [
            row
            for row in timed
            if recommendation.may_ship(result, row)
            and (row.precision == "fp32" or row.top1 is not None)
            and not _has_lost(results, row)
        ]
        if fit:
            row = recommendation.best_for(objective, result, fit)
            events.note(
                f"Taking {row.id}, the best for {objective} of the measured rows that this target runs."
            )
            size = wanted.batch_size if named.batch_sizes else max(row.batch_size, DEFAULT_BATCH_SIZE)
            found = row.config
            return RunConfig(
                found.engine, Device(found.device.kind), found.precision, size, input_type=found.input_type
            )
        if timed:
            break
    events.note(
        f"No measurement shows a faster way than {wanted} to keep the accuracy. To choose, add --precision."
    )
    return None

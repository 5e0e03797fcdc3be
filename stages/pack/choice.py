"""Which file goes into a pack, and what was measured of it."""

from dataclasses import dataclass

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.engines.base import DEFAULT_BATCH_SIZE, RunConfig
from pipeline.engines.registry import ENGINES, unsupported_reason
from pipeline.errors import BadInput
from pipeline.onnx_io.contract import OnnxVariant
from pipeline.results import recommendation, result_files
from pipeline.results.records import Result, Row
from pipeline.results.tuning import THROUGHPUT
from pipeline.system.devices import Device
from stages.common.exporter import Artifact, Exporter
from stages.pack.options import DEVICES_OF, ENGINES_OF, TRITON, PackOptions


@dataclass(frozen=True)
class Choice:
    config: RunConfig
    onnx: Artifact
    result: Result | None
    """Of those in which this file ran at this precision: the newest that settles whether it kept the
    accuracy on this engine, or else the newest."""
    rows: list[Row]
    """Those that did so."""


def choose(exporter: Exporter, options: PackOptions) -> Choice:
    bundle, wanted = exporter.bundle, _wanted(options)
    results = [each.result for each in result_files.all_in(bundle)]
    config = _to_ship(bundle, results, options, wanted) or wanted
    if reason := unsupported_reason(config):
        raise BadInput(reason)
    onnx = exporter.onnx(OnnxVariant.of(config.precision, ENGINES[config.engine].target, config.input_type))
    hashes = {onnx.sha256} | {
        record.sha256
        for name, record in bundle.manifest.files.items()
        if name.startswith("engines/") and onnx.sha256 in record.made_from.inputs.values()
    }
    if runs := _runs(results, config, hashes):
        return Choice(config, onnx, *runs[0])
    events.warn(
        f"{onnx.path.name} has not been scored, and the model card says so. To score it, run `pipe bench "
        f"--engine {config.engine} --precision {config.precision} --data FOLDER`."
    )
    return Choice(config, onnx, None, [])


def loss_among(rows: list[Row], engine: str) -> Row | None:
    return next((row for row in rows if (row.engine, row.verdict) == (engine, "lost")), None)


def _runs(results: list[Result], config: RunConfig, hashes: set[str]) -> list[tuple[Result, list[Row]]]:
    """Those with a verdict come first, so that a quick look later does not hide a loss."""

    def ran_it(row: Row) -> bool:
        return row.precision == config.precision and bool(row.artifact and row.artifact["sha256"] in hashes)

    def settles(row: Row) -> bool:
        return row.engine == config.engine and row.verdict in ("kept", "lost")

    runs = [(result, rows) for result in results if (rows := list(filter(ran_it, result.ran)))]
    return sorted(runs, key=lambda run: not any(map(settles, run[1])))


def _has_lost(results: list[Result], row: Row) -> bool:
    runs = _runs(results, row.config, {row.artifact["sha256"]} if row.artifact else set())
    return row.verdict != "kept" and bool(runs and loss_among(runs[0][1], row.engine))


def _wanted(options: PackOptions) -> RunConfig:
    """What was named, and for the rest what needs no proof."""
    named = options.running
    engine = "ort" if "cpu" in named.devices else ENGINES_OF[options.target][0]
    return named.config(engine, Device.parse(DEVICES_OF[options.target][0]))


def _to_ship(
    bundle: Bundle, results: list[Result], options: PackOptions, wanted: RunConfig
) -> RunConfig | None:
    """The best of the rows that this target can run, in the newest result that timed any."""
    named, objective = options.running, options.objective or THROUGHPUT
    if named.precisions:
        return None
    # A server's device is seldom this machine's, so a row here does not choose it.
    engines = [wanted.engine] if named.engines or options.target == TRITON else ENGINES_OF[options.target]
    kinds = [wanted.device.kind] if named.devices or options.target == TRITON else DEVICES_OF[options.target]

    def suits(row: Row) -> bool:
        config = row.config
        is_as_named = config.input_type in (named.input_types or [config.input_type])
        return config.engine in engines and config.device.kind in kinds and is_as_named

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

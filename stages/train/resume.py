"""`--resume`: finds the run to continue, and merges its stored options with the new ones."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pipeline import events
from pipeline.bundle import workspace
from pipeline.bundle.architecture import AUTOENCODER
from pipeline.bundle.manifest import BEST, LAST
from pipeline.bundle.store import Bundle
from pipeline.data.sources import recorded_name
from pipeline.errors import BadInput, flag_of
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.system import environment
from pipeline.training.settings import TrainSettings
from stages.common.options import Destination
from stages.train.options import TrainOptions, slurm_name

# A run may be lengthened, or rescued from diverging. Any other change would make it a different run.
_MAY_CHANGE = ("epochs", "patience", "lr", "precision", "deterministic")


def resolve(options: TrainOptions) -> TrainOptions:
    """Return the options of the run to continue, with `resume_from` set, or else those of a new run."""
    if not options.resume:
        interrupted = _run_of_same_command(options)
        if interrupted is None:
            return options
        return _resumed_options(interrupted, replace(options, resume=True))

    path = _path_to_resume(options)
    if path and path.is_file():
        return _resolve_foreign_checkpoint(path, options)
    if path and workspace.is_bundle(path):
        return _resumed_options(Bundle(path), options)
    where = f"in {path}" if path else f"under {workspace.ARTIFACTS}/"
    if options.resume_from or not _describes_new_run(options):
        raise BadInput(f"There is no run to resume {where}. Name its bundle, or start one without --resume.")
    events.warn(f"There is no run to resume {where}, so a new one starts.")
    return replace(options, resume=False)


def _describes_new_run(options: TrainOptions) -> bool:
    """Whether the options say what to train, so that a run can start if there is none to resume."""
    names_arch = options.arch not in (None, AUTOENCODER)  # `pipe pretrain` always sets that one
    return bool(options.data or names_arch or options.pretrained or options.given_settings)


def _run_of_same_command(options: TrainOptions) -> Bundle | None:
    """Return the run that this same command left in --out: unfinished, or with `keeps_finished` any."""
    out = options.destination.out
    if not out or options.destination.overwrite:
        return None
    try:
        bundle = Bundle(out)
    except BadInput:
        return None
    training = bundle.manifest.training
    if not training or training["request"] != options.request:
        return None
    return bundle if options.keeps_finished or not training["finished"] else None


def _path_to_resume(options: TrainOptions) -> Path | None:
    """Return the bundle or checkpoint that was named, or else --out, or else the newest matching run."""
    named = options.resume_from
    if named:
        bundle_path = workspace.bundle_containing(workspace.locate(named))
        if bundle_path and named.is_file() and named.name != Path(LAST).name:
            raise BadInput(f"A run resumes only from its last checkpoint. Use --pretrained {named} instead.")
        return bundle_path or named
    out = options.destination.out
    if out:
        return None if out.is_file() else out
    newest = _newest_run(lambda bundle: _matches(bundle, options))
    return newest.path if newest else None


def _matches(bundle: Bundle, options: TrainOptions) -> bool:
    """Whether the run has the data and the kind of model (classifier or autoencoder) in the options."""
    names_model = bool(options.arch or options.pretrained)
    wants_autoencoder = options.arch == AUTOENCODER
    if names_model and bundle.manifest.architecture.is_autoencoder != wants_autoencoder:
        return False
    return options.data is None or bundle.manifest.data in (options.data, recorded_name(options.data))


def _resolve_foreign_checkpoint(path: Path, options: TrainOptions) -> TrainOptions:
    """Resume a checkpoint of the ImageNet example. A repeated command continues the bundle it made."""
    continuation = None if options.destination.overwrite else _continuation_of(path, options)
    if continuation:
        return _resumed_options(continuation, replace(options, resume_from=None))
    if options.data is None:
        raise BadInput(f"{path} does not say what it was trained on. Add --data.")
    return options


def _continuation_of(checkpoint: Path, options: TrainOptions) -> Bundle | None:
    """Return the bundle that an earlier command started from this checkpoint, if there is one."""

    def continues_it(bundle: Bundle) -> bool:
        return _continues_foreign_checkpoint(bundle) and bundle.manifest.source == str(checkpoint.resolve())

    out = options.destination.out
    if not out:
        return _newest_run(continues_it)
    if workspace.is_bundle(out) and continues_it(Bundle(out)):
        return Bundle(out)
    return None


def _continues_foreign_checkpoint(bundle: Bundle) -> bool:
    """Whether the run resumed another program's checkpoint: it has a source, but no --pretrained."""
    training = bundle.manifest.training
    return training is not None and bool(bundle.manifest.source) and not training["settings"]["pretrained"]


def _newest_run(is_wanted: Callable[[Bundle], bool]) -> Bundle | None:
    """Return the newest wanted run. Within a SLURM job, only the job's own runs count."""
    job = slurm_name()

    def is_candidate(bundle: Bundle) -> bool:
        name = bundle.path.name
        is_of_this_job = job is None or name == job or name.startswith(f"{job}-")
        return is_of_this_job and bundle.manifest.training is not None and is_wanted(bundle)

    return workspace.newest_bundle(is_candidate, with_weights=False)


def _resumed_options(bundle: Bundle, options: TrainOptions) -> TrainOptions:
    """Return the run's stored options, with the changes in `options` that a resumed run allows."""
    path = bundle.path
    training = bundle.manifest.training
    has_checkpoint = (path / LAST).is_file() or (path / BEST).is_file()
    # A run that was killed during its first save has neither a checkpoint nor weights, and starts again.
    can_restart = (
        bundle.manifest.model_file not in bundle.manifest.files and not _continues_foreign_checkpoint(bundle)
    )
    if not training or not (has_checkpoint or can_restart):
        raise BadInput(f"{path} has no checkpoint to resume. To fine-tune it, use --pretrained {path}.")
    out = options.destination.out
    if out and out.resolve() != path.resolve():
        raise BadInput(f"A run resumes in its own bundle, {path}. Leave out --out, or copy the bundle first.")

    stored = training["settings"]
    settings = asdict(TrainSettings()) | TrainSettings.pick_fields(stored)  # an older run lacks some
    changes = _changed_settings(options, settings, TrainSettings.pick_fields(training["given"]))
    forbidden = {name: settings[name] for name in changes if name not in _MAY_CHANGE}
    _reject_changes(bundle, forbidden | _changed_inputs(bundle, options))
    for name, value in changes.items():
        events.note(f"{flag_of(name)} changes from {settings[name]} to {value} for the rest of the run.")

    has_same_ranks = options.nproc in (None, stored["nproc"])
    keeps_threads = has_same_ranks and stored["threads"] <= environment.usable_cpus()
    stored_threads = stored["threads"] if keeps_threads else None
    return replace(
        options,
        arch=stored["arch"],
        pretrained=stored["pretrained"],
        weights=Path(stored["weights"]) if stored.get("weights") else None,
        limit=stored["limit"],
        data=options.data or bundle.manifest.data,
        columns=bundle.manifest.columns | options.columns,
        model_args=stored["model_arg"],
        given_settings=settings | changes,
        skip_bad=options.skip_bad or bool(stored.get("skip_bad")),
        feed=options.feed or stored["feed"],
        device=options.device or stored["device"],
        threads=options.threads or stored_threads,
        compile=stored["compile"] if options.compile is None else options.compile,
        nproc=options.nproc or stored["nproc"],
        resume_from=path if has_checkpoint else None,
        preprocess=PreprocessChanges(**asdict(bundle.preprocess)),
        destination=Destination(path, overwrite=True),
    )


def _changed_settings(
    options: TrainOptions, current: dict[str, Any], of_first_command: dict[str, Any]
) -> dict[str, Any]:
    """Return the settings in `options` that differ from the run's current ones."""
    changes = {}
    for name, value in options.given_settings.items():
        if value == current[name]:
            continue
        # Repeating the first command, as a requeued job does, must not undo what a later one changed.
        # A command that names the bundle is no such repeat.
        is_deliberate = options.resume_from is not None and name in _MAY_CHANGE
        if value == of_first_command.get(name) and not is_deliberate:
            events.note(f"Keeping {flag_of(name)} {_format(current[name])}, the run's current value.")
        else:
            changes[name] = value
    return changes


def _changed_inputs(bundle: Bundle, options: TrainOptions) -> dict[str, Any]:
    """Return the stored value of each flag for the model, --limit or the preprocessing that now differs."""
    manifest = bundle.manifest
    assert manifest.training is not None
    stored = manifest.training["settings"]
    of_first_command = manifest.training["given"]
    changed = {}

    name = manifest.architecture.name
    if options.arch and options.arch not in (name, name.partition("/")[2], of_first_command["arch"]):
        changed["arch"] = stored["arch"]
    if options.pretrained:
        spellings = {options.pretrained, str(Path(options.pretrained).resolve())}
        if spellings.isdisjoint((stored["pretrained"], of_first_command["pretrained"])):
            changed["pretrained"] = stored["pretrained"]
    if options.weights and str(options.weights.resolve()) != stored.get("weights"):
        changed["weights"] = stored.get("weights")
    for flag, value in options.search_flags.items():
        if value != of_first_command.get(flag):
            changed[flag] = of_first_command.get(flag)
    if options.model_args and options.model_args != stored["model_arg"]:
        changed["model_arg"] = stored["model_arg"]
    if options.limit not in (None, stored["limit"]):
        changed["limit"] = stored["limit"]
    stored_preprocess = asdict(manifest.preprocess)
    for key, value in options.preprocess.as_dict().items():
        if value != stored_preprocess[key]:
            changed[key] = stored_preprocess[key]
    return changed


def _reject_changes(bundle: Bundle, stored_values: dict[str, Any]) -> None:
    if stored_values:
        name = min(stored_values)
        raise BadInput(
            f"{flag_of(name)} cannot change in a resumed run, and {bundle.path} has "
            f"{_format(stored_values[name])}. Leave it out, or start a new run with "
            f"--pretrained {bundle.path}."
        )


def _format(value: Any) -> str:
    """Return a setting's value for a message."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if value in (None, (), [], {}):
        return "none"
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)

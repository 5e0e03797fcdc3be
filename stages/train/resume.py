"""`--resume`: which run is meant, and its options, held against those given now."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pipeline import events
from pipeline.bundle import workspace
from pipeline.bundle.architecture import AUTOENCODER
from pipeline.bundle.manifest import BEST, LAST, WEIGHTS
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput, flag_of
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.system import environment
from pipeline.training.settings import TrainSettings
from stages.common.options import Destination
from stages.train.options import TrainOptions, slurm_name

# A run may be lengthened, or rescued from diverging. Any other change would make it a different run.
_MAY_CHANGE = ("epochs", "patience", "lr", "precision", "deterministic")


def resolve(options: TrainOptions) -> TrainOptions:
    """The options of the run to continue, which `resume_from` then names; or else those of a new run."""
    if not options.resume:
        earlier = _same_request(options)
        return _options_of(earlier, replace(options, resume=True)) if earlier else options
    path = _meant(options)
    if path and path.is_file():
        if not options.destination.overwrite and (begun := _continuation_of(path, options)):
            return _options_of(begun, replace(options, resume_from=None))
        if options.data is None:
            raise BadInput(f"{path} does not say what it was trained on. Add --data.")
        return options
    if path and workspace.is_bundle(path):
        return _options_of(Bundle(path), options)
    where = f"in {path}" if path else f"under {workspace.ARTIFACTS}/"
    if options.resume_from or not (
        options.data or options.arch not in (None, AUTOENCODER) or options.pretrained or options.chosen
    ):
        raise BadInput(f"There is no run to resume {where}. Name its bundle, or start one without --resume.")
    events.warn(f"There is no run to resume {where}, so a new one starts.")
    return replace(options, resume=False)


def _same_request(options: TrainOptions) -> Bundle | None:
    """The run that this very command left in --out when it was killed."""
    out, overwrite = options.destination.out, options.destination.overwrite
    with suppress(BadInput):
        training = Bundle(out).manifest.training if out and not overwrite else None
        if out and training and training["request"] == options.request:
            return Bundle(out) if options.keeps_finished or not training["finished"] else None
    return None


def _meant(options: TrainOptions) -> Path | None:
    if named := options.resume_from:
        holder = workspace.holder_of(workspace.locate(named))
        if holder and named.is_file() and named.name != Path(LAST).name:
            raise BadInput(f"A run goes on from its last checkpoint. Use --pretrained {named} instead.")
        return holder or named
    if out := options.destination.out:
        return None if out.is_file() else out
    sources = options.data, str(Path(options.data or "").resolve())

    def suits(bundle: Bundle) -> bool:
        is_named = options.arch or options.pretrained
        is_same_kind = not is_named or bundle.manifest.architecture.is_autoencoder == (
            options.arch == AUTOENCODER
        )
        return is_same_kind and (options.data is None or bundle.manifest.data in sources)

    newest = _newest_run(suits)
    return newest.path if newest else None


def _continuation_of(foreign: Path, options: TrainOptions) -> Bundle | None:
    """The run that the same command began, so that repeating it does not start over."""

    def suits(bundle: Bundle) -> bool:
        training = bundle.manifest.training
        continues = training is not None and not training["settings"]["pretrained"]
        return continues and bundle.manifest.source == str(foreign.resolve())

    if out := options.destination.out:
        return Bundle(out) if workspace.is_bundle(out) and suits(Bundle(out)) else None
    return _newest_run(suits)


def _newest_run(suits: Callable[[Bundle], bool]) -> Bundle | None:
    """Within a SLURM job, only the job's own runs count."""
    job = slurm_name()

    def is_candidate(bundle: Bundle) -> bool:
        is_ours = job is None or f"{bundle.path.name}-".startswith(f"{job}-")
        return is_ours and bundle.manifest.training is not None and suits(bundle)

    return workspace.newest_bundle(is_candidate, with_weights=False)


def _options_of(bundle: Bundle, given: TrainOptions) -> TrainOptions:
    training, path, out = bundle.manifest.training, bundle.path, given.destination.out
    has_checkpoint = any((path / name).is_file() for name in (LAST, BEST))
    began_elsewhere = training and bundle.manifest.source and not training["settings"]["pretrained"]
    if not training or (not has_checkpoint and (WEIGHTS in bundle.manifest.files or began_elsewhere)):
        raise BadInput(f"{path} has no checkpoint to resume. To train on from it, use --pretrained {path}.")
    if out and out.resolve() != path.resolve():
        raise BadInput(f"A run goes on in its own bundle, {path}. Leave out --out, or copy the bundle first.")
    used = training["settings"]
    settings, first_given = TrainSettings.among(used), TrainSettings.among(training["given"])
    changed = {name: value for name, value in given.chosen.items() if value != settings[name]}
    for name in [name for name, value in changed.items() if value == first_given.get(name)]:
        # The first command, repeated, must not undo what a later one changed.
        if not (given.resume_from and name in _MAY_CHANGE):
            events.note(f"Keeping {flag_of(name)} {_spell(settings[name])}, which the run has since taken.")
            del changed[name]
    _refuse_changes(bundle, given, {name: settings[name] for name in changed.keys() - _MAY_CHANGE})
    for name, value in changed.items():
        events.note(f"{flag_of(name)} changes from {settings[name]} to {value} for the rest of the run.")
    same_ranks = given.nproc in (None, used["nproc"])
    threads = used["threads"] if same_ranks and used["threads"] <= environment.usable_cpus() else None
    return replace(
        given,
        **{name: used[name] for name in ("arch", "pretrained", "limit")},
        data=given.data or bundle.manifest.data,
        model_args=used["model_arg"],
        chosen=settings | changed,
        skip_bad=given.skip_bad or bool(used.get("skip_bad")),
        feed=given.feed or used["feed"],
        device=given.device or used["device"],
        threads=given.threads or threads,
        compile=used["compile"] if given.compile is None else given.compile,
        nproc=given.nproc or used["nproc"],
        # With no checkpoint, it was killed in its very first save, and starts again.
        resume_from=path if has_checkpoint else None,
        preprocess=PreprocessChanges(**asdict(bundle.preprocess)),
        destination=Destination(path, overwrite=True),
    )


def _refuse_changes(bundle: Bundle, given: TrainOptions, changed: dict[str, Any]) -> None:
    """`changed` has the stored value of each setting that now differs."""
    manifest = bundle.manifest
    assert manifest.training is not None
    used, name = manifest.training["settings"], manifest.architecture.name
    first = manifest.training["given"]
    pretrained = given.pretrained and {given.pretrained, str(Path(given.pretrained).resolve())}
    differs = {
        "arch": given.arch and given.arch not in (name, name.partition("/")[2], first["arch"]),
        "pretrained": pretrained and pretrained.isdisjoint((used["pretrained"], first["pretrained"])),
        "model_arg": given.model_args and given.model_args != used["model_arg"],
        "limit": given.limit not in (None, used["limit"]),
    }
    changed |= {key: used[key] for key in differs if differs[key]}
    stored = asdict(manifest.preprocess)
    changed |= {key: stored[key] for key, value in given.preprocess.given().items() if value != stored[key]}
    for key, value in sorted(changed.items()):
        raise BadInput(
            f"{flag_of(key)} cannot change in a resumed run, and {bundle.path} has {_spell(value)}. Leave it "
            f"out, or start a new run with --pretrained {bundle.path}."
        )


def _spell(value: Any) -> str:
    return (",".join(map(str, value)) if isinstance(value, tuple) else str(value)) if value else "none"

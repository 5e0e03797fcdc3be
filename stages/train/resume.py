"""`--resume`: which run is meant, and its options, held against those given now."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pipeline import environment, events, workspace
from pipeline.bundle import BEST, LAST, WEIGHTS, Bundle
from pipeline.errors import BadInput
from pipeline.preprocess import PreprocessChanges
from pipeline.training.settings import Settings
from stages.options import Destination
from stages.train.options import TrainOptions, flag_of, slurm_name

# A run may be lengthened, or rescued from diverging. Any other change would make it a different run.
_MAY_CHANGE = ("epochs", "patience", "lr", "precision", "deterministic")


def resolve(options: TrainOptions) -> TrainOptions:
    """The options of the run to continue, which `resume_from` then names; or else those of a new run."""
    if not options.resume:
        return options
    path = _meant(options)
    if path and path.is_file():
        if options.data is None:
            raise BadInput(f"{path} does not say what it was trained on. Add --data.")
        return options
    if path and workspace.is_bundle(path):
        return _options_of(Bundle(path), options)
    where = f"in {path}" if path else f"under {workspace.ARTIFACTS}/"
    if options.resume_from or not (options.data or options.arch or options.pretrained or options.chosen):
        raise BadInput(f"There is no run to resume {where}. Name its bundle, or start one without --resume.")
    events.warn(f"There is no run to resume {where}, so a new one starts.")
    return replace(options, resume=False)


def _meant(options: TrainOptions) -> Path | None:
    if named := options.resume_from:
        if (
            named.is_file()
            and named.parent.name == "checkpoints"
            and workspace.is_bundle(named.parent.parent)
        ):
            if named.name != Path(LAST).name:
                raise BadInput(f"A run goes on from its last checkpoint. Use --pretrained {named} instead.")
            return named.parent.parent
        return workspace.locate(named)
    if options.destination.out:
        return options.destination.out if not options.destination.out.is_file() else None
    if name := slurm_name():
        return workspace.ARTIFACTS / name

    def suits(bundle: Bundle) -> bool:
        sources = (options.data, str(Path(options.data or "").resolve()))
        return bool(bundle.manifest.training) and (options.data is None or bundle.manifest.data in sources)

    newest = workspace.newest_bundle(suits, with_weights=False)
    return newest.path if newest else None


def _options_of(bundle: Bundle, given: TrainOptions) -> TrainOptions:
    training, path, out = bundle.manifest.training, bundle.path, given.destination.out
    has_checkpoint = any((path / name).is_file() for name in (LAST, BEST))
    if not training or (WEIGHTS in bundle.manifest.files and not has_checkpoint):
        raise BadInput(f"{path} has no checkpoint to resume. To train on from it, use --pretrained {path}.")
    if out and out.resolve() != path.resolve():
        raise BadInput(f"A run goes on in its own bundle, {path}. Leave out --out, or copy the bundle first.")
    used = training["settings"]
    settings, first_given = Settings.among(used), Settings.among(training["given"])
    changed = {
        k: v for k, v in given.chosen.items() if v not in (settings[k], first_given.get(k, settings[k]))
    }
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
        feed=given.feed or used["feed"],
        device=given.device or used["device"],
        threads=given.threads or threads,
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
    pretrained = given.pretrained and (
        given.pretrained,
        str(workspace.locate(Path(given.pretrained)).resolve()),
    )
    differs = {
        "arch": given.arch and given.arch not in (name, name.partition("/")[2], used["arch"]),
        "pretrained": pretrained and used["pretrained"] not in pretrained,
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

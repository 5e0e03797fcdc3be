"""Each kind of thing that a model can come from. A slip is answered before torch is imported."""

import copy
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.bundle import workspace
from pipeline.bundle.architecture import CAPTURED, ONNX, Architecture
from pipeline.data.labels import Labels
from pipeline.errors import BadInput, flag_of
from pipeline.images.preprocessing import Preprocess
from pipeline.models.checkpoints import file_kinds
from stages.load.options import LoadOptions

if TYPE_CHECKING:
    from torch import nn

    from pipeline.models.capture.custom_model import Captured
    from pipeline.models.zoo.pretrained import Pretrained

_CODE = re.compile(r"(.+\.py|[A-Za-z_][\w.]+):([A-Za-z_]\w*)")
_OPTIONAL = {
    "arch": "arch",
    "model_args": "model_arg",
    "weights": "weights",
    "key": "key",
    "onnx_output": "onnx_output",
}


@dataclass(frozen=True)
class Loaded:
    content: bytes
    """The bundle's model file."""
    architecture: Architecture
    preprocess: Preprocess
    labels: Labels | None = None
    assumed: tuple[str, ...] = ()
    """The fields of the preprocessing that neither the source nor the user gave."""


@dataclass(frozen=True)
class Source:
    name: str
    """For the bundle's folder."""
    origin: str
    open: Callable[[], Loaded]


def identify(source: str, options: LoadOptions) -> Source:
    path = Path(source).expanduser() if source.startswith("~/") else Path(source)
    if path.is_file():
        return _file(path, options)
    if code := _CODE.fullmatch(source):
        _allow(options, source, "model_args", "weights", "key")
        for needed in (Path(code[1]) if code[1].endswith(".py") else None, options.weights):
            if needed and not needed.is_file():
                raise BadInput(f"{needed} does not exist. Check the path.")
        origin = f"{Path(code[1]).resolve()}:{code[2]}" if code[1].endswith(".py") else source
        return Source(code[2], origin, partial(_from_code, code[1], code[2], options))
    if source.startswith(("timm/", "torchvision/")):
        _allow(options, source, "model_args")
        return Source(source.partition("/")[2], source, partial(_from_hub, source, options))
    if (is_saved := (path / "config.json").is_file()) or source.startswith("hf/"):
        _allow(options, source)
        name = str(path.resolve()) if is_saved else source.removeprefix("hf/")
        return Source(
            Path(name).name, name if is_saved else source, partial(_from_transformers, name, options)
        )
    cause = (
        "is a bundle already"
        if workspace.is_bundle(path)
        else "is a folder"
        if path.is_dir()
        else "does not exist"
    )
    raise BadInput(
        f"{source} {cause}. Name a model file, my_net.py:Net, timm/NAME, torchvision/NAME or hf/ORG/NAME."
    )


def of_module(model: "nn.Module", options: LoadOptions) -> Source:
    name = type(model).__name__
    _allow(options, name)
    return Source(
        name, f"{type(model).__module__}:{name}", lambda: _from_module(name, copy.deepcopy(model), options)
    )


def _file(path: Path, options: LoadOptions) -> Source:
    if path.suffix == ".py":
        raise BadInput(f"Say which class or function in {path} makes the model, as in {path}:Net.")
    kind = file_kinds.kind_of(path)
    if kind == file_kinds.TORCHSCRIPT and not options.trust:
        raise BadInput(
            f"{path} is {kind}, and opening one runs its code. If you trust whoever made it, add --trust."
        )
    opener, allowed = {
        file_kinds.ONNX: (_from_onnx, ["onnx_output"]),
        file_kinds.EXPORTED: (_from_archive, []),
        file_kinds.TORCHSCRIPT: (_from_checkpoint, []),
    }.get(kind, (_from_checkpoint, ["arch", "model_args", "key"]))
    _allow(options, f"{path}, which is {kind}", *allowed)
    return Source(_stem(path), str(path.resolve()), partial(opener, path, options))


def _stem(path: Path) -> str:
    return Path(path.name.removesuffix(".tar")).stem


def _allow(options: LoadOptions, source: str, *allowed: str) -> None:
    for name, flag in _OPTIONAL.items():
        if name not in allowed and getattr(options, name) not in (None, {}):
            raise BadInput(f"{flag_of(flag)} does not apply to {source}. Leave it out.")
    if options.arch == "":
        raise BadInput("--arch is empty. Name an architecture, or leave it out.")


def _unknown(preprocess: Preprocess, options: LoadOptions) -> tuple[str, ...]:
    return tuple(name for name in vars(preprocess) if name not in options.preprocess.given())


def _from_hub(name: str, options: LoadOptions) -> Loaded:
    from pipeline.models.zoo import registry

    return _from_catalogue(registry.pretrained(name, _sized_args(name, options)), options)


def _from_checkpoint(path: Path, options: LoadOptions) -> Loaded:
    from pipeline.models.checkpoints import checkpoint, user_code

    with user_code.importable(path.parent) if options.trust else nullcontext():
        content = user_code.read_trusted(path) if options.trust else checkpoint.read(path)
        if options.trust and (whole := checkpoint.whole_model_in(content, options.key)) is not None:
            _allow(options, f"{path}, which holds a whole model", "key")
            return _from_module(_stem(path), whole, options)
    args = _sized_args(options.arch, options) if options.arch else options.model_args
    loaded = _from_catalogue(checkpoint.model_in(path, content, options.arch, args, options.key), options)
    return replace(loaded, assumed=_unknown(loaded.preprocess, options))


def _sized_args(name: str, options: LoadOptions) -> dict[str, object]:
    from pipeline.models.zoo import registry

    if not options.preprocess.size:
        return options.model_args
    usual, _ = registry.describe(name, classes=2)
    return registry.configure(replace(usual, args={}), options.preprocess.size, options.model_args).args


def _from_catalogue(found: "Pretrained", options: LoadOptions) -> Loaded:
    from pipeline.models import weights
    from pipeline.models.zoo import registry

    preprocess = options.preprocess.apply(found.preprocess)
    registry.require_fit(found.model, found.architecture, preprocess)
    return Loaded(weights.serialize(found.model.state_dict()), found.architecture, preprocess, found.labels)


def _from_code(place: str, name: str, options: LoadOptions) -> Loaded:
    from pipeline.models.checkpoints import checkpoint, user_code

    with user_code.importable(Path(place).parent):
        names = user_code.names_in(place, name)
        if path := options.weights:
            content = user_code.read_trusted(path, names) if options.trust else checkpoint.read(path)
            whole = checkpoint.whole_model_in(content, options.key) if options.trust else None
            kinds = {type(each).__name__ for each in (whole, getattr(whole, "module", whole))}
            if whole is not None and name in kinds and not options.model_args:  # it knows its own arguments
                return _from_module(name, whole, options)
            content = content.state_dict() if hasattr(content, "state_dict") else content
            state = checkpoint.state_in(path, content, options.key)
        model = user_code.construct(names, name, options.model_args, has_weights=bool(path))
        if path:
            checkpoint.fill(model, state, f"{path} does not fit {name}", "Check --model-arg.")
        return _from_module(name, model, options)


def _from_transformers(name: str, options: LoadOptions) -> Loaded:
    from pipeline.models.zoo import from_transformers

    model, preprocess, labels = from_transformers.pretrained(name, options.preprocess)
    return replace(
        _from_module(Path(name).name, model, replace(options, preprocess=preprocess)), labels=labels
    )


def _from_module(name: str, model: "nn.Module", options: LoadOptions) -> Loaded:
    from pipeline.models.capture import custom_model

    return _from_program(name, custom_model.from_module(model, options.preprocess), options)


def _from_archive(path: Path, options: LoadOptions) -> Loaded:
    from pipeline.models.capture import custom_model

    return _from_program(_stem(path), custom_model.from_archive(path, options.preprocess), options)


def _from_program(name: str, captured: "Captured", options: LoadOptions) -> Loaded:
    from pipeline.models import weights

    program, preprocess, classes = captured
    content = weights.serialize(program.state, program)
    return Loaded(
        content, Architecture(CAPTURED + name, classes), preprocess, None, _unknown(preprocess, options)
    )


def _from_onnx(path: Path, options: LoadOptions) -> Loaded:
    from pipeline.convert.from_onnx import adopt

    found = adopt(path, options.preprocess, options.onnx_output)
    assumed = () if found.is_described else _unknown(found.preprocess, options)
    architecture = Architecture(ONNX + _stem(path), found.classes)
    return Loaded(found.model.SerializeToString(), architecture, found.preprocess, found.labels, assumed)

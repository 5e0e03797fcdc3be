"""Reads a `torch.export` archive as a Program. `torch.export.load` would unpickle and eval parts of it."""

import io
import json
import zipfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pipeline.errors import BadInput, summarize
from pipeline.models.capture import tracing
from pipeline.models.capture.program import IMAGES, Program
from pipeline.models.checkpoints import unpickle
from pipeline.models.state_dicts import State

# The enum values of the archive's schema.
_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    12: "bool",
    13: "bfloat16",
}
_MEMORY_FORMATS = {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"}
_KEYWORD_ARGUMENT = 2

_ASSERTIONS = ("_assert", "sym_constrain")
_COMPARISONS = ("eq", "ne", "ge", "gt", "le", "lt", "and_", "or_")  # only assertions read them
_RESHAPES = ("view.default", "reshape.default", "_unsafe_view.default")


class Pt2Model(NamedTuple):
    program: Program
    input_shape: tuple[int | None, ...]
    """A dynamic axis is None."""


def read(path: Path) -> Pt2Model:
    try:
        with zipfile.ZipFile(path) as archive:
            return _ArchiveReader(archive).read()
    except BadInput:
        raise
    except Exception as error:  # a damaged archive can raise nearly anything
        raise BadInput(
            f"{path} is damaged, or from a version of torch that pipe does not support "
            f"({summarize(error)}). Save it again."
        ) from error


def with_dynamic_batch(program: Program, fixed_batch: int) -> Program:
    """Return a copy whose shapes no longer hold the batch size. It guesses, so check the result."""
    steps = [_with_dynamic_shape(step, fixed_batch) for step in program.steps]
    return Program(steps, program.output, program.state)


def _with_dynamic_shape(step: dict[str, Any], fixed_batch: int) -> dict[str, Any]:
    if step["op"] not in (*_RESHAPES, "expand.default") or not step["args"][1]:
        return step
    source, shape, *other_args = step["args"]
    leading, *trailing = shape
    is_reshape = step["op"] in _RESHAPES
    if is_reshape and "weight" in source:
        return step
    if is_reshape and -1 not in trailing:
        leading = -1
    elif isinstance(leading, int) and leading > 0 and leading % fixed_batch == 0:
        leading = {"batch": [leading // fixed_batch, 0]}
    return step | {"args": [source, [leading, *trailing], *other_args]}


def _find_scores_output(outputs: list[dict[str, Any]], module: dict[str, Any]) -> dict[str, Any]:
    """Return the output that holds the class scores.

    The archive lists its outputs flat. They are nested again as meta tensors, so that the same rule chooses
    as for a traced module.
    """
    meta_tensors = [_meta_tensor(output, module) for output in outputs]
    _, tree_spec = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])
    scores = tracing.find_scores(_unflatten(iter(meta_tensors), tree_spec, module), warn=True)
    return next(output for output, tensor in zip(outputs, meta_tensors, strict=True) if tensor is scores)


def _meta_tensor(output: dict[str, Any], module: dict[str, Any]) -> torch.Tensor | None:
    if "as_tensor" not in output:
        return None
    meta = module["graph"]["tensor_values"][output["as_tensor"]["name"]]
    sizes = [size.get("as_int", 2) for size in meta["sizes"]]
    return torch.empty(sizes, dtype=getattr(torch, _DTYPES[meta["dtype"]]), device="meta")


def _unflatten(leaves: Iterator[Any], spec: dict[str, Any], module: dict[str, Any]) -> Any:
    """Nest the leaves in dicts and lists, as a serialized pytree spec describes."""
    if spec["type"] is None:
        return next(leaves)
    children = [_unflatten(leaves, child, module) for child in spec["children_spec"]]
    names = _child_names(spec, module)
    if names and len(names) == len(children):
        return dict(zip(names, children, strict=True))
    return children


def _child_names(spec: dict[str, Any], module: dict[str, Any]) -> Any:
    """Return the keys of a dict, or the fields of a named tuple or a dataclass. Otherwise return None."""
    context = spec["context"]
    if spec["type"] == "collections.namedtuple":
        return module.get("treespec_namedtuple_fields", {}).get(context, {}).get("field_names")
    if not (isinstance(context, str) and context.startswith("[")):
        return None
    names = json.loads(context)
    is_dataclass = bool(names) and isinstance(names[0], list)
    return names[0] if is_dataclass else names


class _ArchiveReader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._program = Program()
        self._graph_inputs: dict[str, dict[str, str]] = {}
        """For each input of the archive's graph, the program's argument: a weight, or the images."""

    def read(self) -> Pt2Model:
        document = json.loads(self._read_file("*models/*.json", "serialized_exported_program.json"))
        module = document["graph_module"]
        graph = module["graph"]
        signature = module["signature"]
        state = self._read_tensors("weights", "state_dict") | self._read_tensors("constants", "constants")
        inputs = []
        for spec in signature["input_specs"]:
            ((kind, fields),) = spec.items()
            if kind == "user_input":
                inputs.append(fields["arg"]["as_tensor"]["name"])
            else:
                name = fields[f"{kind}_name"]
                tensor = state[name].float() if state[name].dtype == torch.float16 else state[name]
                self._graph_inputs[fields["arg"]["name"]] = self._program.add_weight(name, tensor)
        outputs = [spec["user_output"]["arg"] for spec in signature["output_specs"] if "user_output" in spec]
        if len(inputs) != 1 or not outputs:
            raise BadInput(
                f"The program is not an image classifier: it takes {len(inputs)} inputs, "
                "not one batch of images."
            )
        self._graph_inputs[inputs[0]] = {"value": IMAGES}
        for node in graph["nodes"]:
            self._add_node(node)
        self._program.output = self._convert(_find_scores_output(outputs, module))["value"]
        input_shape = tuple(size.get("as_int") for size in graph["tensor_values"][inputs[0]]["sizes"])
        return Pt2Model(self._program, input_shape)

    def _add_node(self, node: dict[str, Any]) -> None:
        op = node["target"].removeprefix("torch.ops.aten.").removeprefix("_operator.")
        if op.startswith(_ASSERTIONS) or op in _COMPARISONS:
            return
        if "higher_order" in op:
            raise BadInput(
                f"The program has a branch, a loop or a block such as no_grad ({op}). "
                "Load its class instead, as my_net.py:Net."
            )
        args = []
        kwargs = {}
        for node_input in node["inputs"]:
            if node_input.get("kind") == _KEYWORD_ARGUMENT:
                kwargs[node_input["name"]] = self._convert(node_input["arg"])
            else:
                args.append(self._convert(node_input["arg"]))
        outputs = [self._convert(output) for output in node["outputs"]]
        result = outputs[0] if len(outputs) == 1 else outputs
        out = (
            [(item or {}).get("value", "") for item in result]
            if isinstance(result, list)
            else result["value"]
        )
        self._program.steps.append({"op": op, "args": args, "kwargs": kwargs, "out": out})

    def _convert(self, union: dict[str, Any]) -> Any:
        """Convert an argument from the archive's format to the program's."""
        ((kind, content),) = union.items()
        match kind:
            case "name" | "as_name":
                return self._graph_inputs.get(content, {"value": f"node/{content}"})
            case "as_tensor" | "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self._convert(content)
            case "as_tensors" | "as_sym_ints" | "as_sym_floats" | "as_optional_tensors":
                return list(map(self._convert, content))
            case "as_int" | "as_ints" | "as_bool" | "as_bools" | "as_string" | "as_strings":
                return content
            case "as_float":  # infinity is stored as a string
                return float(content)
            case "as_floats":
                return list(map(float, content))
            case "as_none":
                return None
            case "as_scalar_type":
                return {"dtype": "float32" if _DTYPES[content] == "float16" else _DTYPES[content]}
            case "as_memory_format":
                return {"memory_format": _MEMORY_FORMATS[content]}
            case "as_layout":
                return {"layout": "strided"}
            case "as_device":
                return {"device": None}
        raise KeyError(kind)

    def _read_tensors(self, folder: str, legacy_name: str) -> State:
        config = self._read_file(f"*data/{folder}/*_config.json")
        if not config:  # saved by torch before 2.9
            content = self._read_file(f"*data/{folder}/*.pt", f"serialized_{legacy_name}.pt")
            return dict(unpickle.load(io.BytesIO(content))) if content else {}
        state = {}
        for name, entry in json.loads(config)["config"].items():
            content = self._read_file(f"*data/{folder}/{entry['path_name']}")
            if entry["use_pickle"]:
                state[name] = unpickle.load(io.BytesIO(content))
            else:
                state[name] = _tensor_from_bytes(content, entry["tensor_meta"])
        return state

    def _read_file(self, *patterns: str) -> bytes:
        """Return the content of the first file that matches a pattern, or no bytes if none does."""
        for name in self._archive.namelist():
            if any(fnmatch(name, pattern) for pattern in patterns):
                return self._archive.read(name)
        return b""


def _tensor_from_bytes(content: bytes, meta: dict[str, Any]) -> torch.Tensor:
    dtype = getattr(torch, _DTYPES[meta["dtype"]])
    storage = torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)
    sizes = [size["as_int"] for size in meta["sizes"]]
    strides = [stride["as_int"] for stride in meta["strides"]]
    return storage.as_strided(sizes, strides, meta["storage_offset"]["as_int"])

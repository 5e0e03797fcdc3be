"""A `torch.export` archive as a Program. torch's own loader would unpickle and evaluate parts of the file."""

import io
import json
import zipfile
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pipeline.errors import BadInput, summarize
from pipeline.models.capture import tracing
from pipeline.models.capture.program import IMAGES, Program
from pipeline.models.checkpoints import unpickle
from pipeline.models.state_dicts import State

# By their numbers in the archive's schema.
_DTYPES = dict(
    enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1)
) | {12: "bool", 13: "bfloat16"}
_FORMATS = dict(enumerate(("contiguous_format", "channels_last", "channels_last_3d", "preserve_format"), 1))
_BY_KEYWORD = 2
_CHECKS = ("_assert", "sym_constrain")
_COMPARISONS = ("eq", "ne", "ge", "gt", "le", "lt", "and_", "or_")  # only the checks read them
_RESHAPES = ("view.default", "reshape.default", "_unsafe_view.default")


class Exported(NamedTuple):
    program: Program
    shape: tuple[int | None, ...]
    """Of its input. None where any length will do."""


def read(path: Path) -> Exported:
    try:
        with zipfile.ZipFile(path) as archive:
            return _Archive(archive).exported()
    except BadInput:
        raise
    except Exception as error:  # a damaged archive can raise nearly anything
        raise BadInput(
            f"{path} is damaged, or from a torch that pipe does not know ({summarize(error)}). Save it again."
        ) from error


def for_any_batch(program: Program, fixed: int) -> Program:
    """Guesses that a leading size which equals the example's batch is the batch. Check the result."""

    def freed(step: dict[str, Any]) -> dict[str, Any]:
        if step["op"] not in (*_RESHAPES, "expand.default") or not step["args"][1]:
            return step
        source, (first, *rest) = step["args"][:2]
        if step["op"] in _RESHAPES and "weight" in source:
            return step
        if step["op"] in _RESHAPES and -1 not in rest:
            first = -1
        elif isinstance(first, int) and first > 0 and first % fixed == 0:
            first = {"batch": [first // fixed, 0]}
        return step | {"args": [source, [first, *rest], *step["args"][2:]]}

    return Program(list(map(freed, program.steps)), program.output, program.state)


def _scores_among(outputs: list[dict[str, Any]], module: dict[str, Any]) -> dict[str, Any]:
    """The archive lists the outputs flat. They are nested again, and chosen from as a live model's are."""

    def stand_in(output: dict[str, Any]) -> torch.Tensor | None:
        if "as_tensor" not in output:
            return None
        meta = module["graph"]["tensor_values"][output["as_tensor"]["name"]]
        sizes = [size.get("as_int", 2) for size in meta["sizes"]]
        return torch.empty(sizes, dtype=getattr(torch, _DTYPES[meta["dtype"]]), device="meta")

    def nested(spec: dict[str, Any]) -> Any:
        if spec["type"] is None:
            return next(leaves)
        children, context = list(map(nested, spec["children_spec"])), spec["context"]
        if spec["type"] == "collections.namedtuple":
            names = module.get("treespec_namedtuple_fields", {}).get(context, {}).get("field_names")
        else:
            names = json.loads(context) if isinstance(context, str) and context.startswith("[") else None
            names = names[0] if names and isinstance(names[0], list) else names  # a dataclass's
        return dict(zip(names, children, strict=True)) if names and len(names) == len(children) else children

    stand_ins = list(map(stand_in, outputs))
    leaves, (_, spec) = iter(stand_ins), json.loads(module["module_call_graph"][0]["signature"]["out_spec"])
    scores = tracing.scores_in(nested(spec), warns=True)
    return next(output for output, each in zip(outputs, stand_ins, strict=True) if each is scores)


class _Archive:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._program = archive, Program()
        self._known: dict[str, dict[str, str]] = {}

    def exported(self) -> Exported:
        module = json.loads(self._read("*models/*.json", "serialized_exported_program.json"))["graph_module"]
        graph, state = (
            module["graph"],
            self._tensors("weights", "state_dict") | self._tensors("constants", "constants"),
        )
        inputs = []
        for spec in module["signature"]["input_specs"]:
            ((kind, fields),) = spec.items()
            if kind == "user_input":
                inputs.append(fields["arg"]["as_tensor"]["name"])
            else:
                name = fields[f"{kind}_name"]
                tensor = state[name].float() if state[name].dtype == torch.float16 else state[name]
                self._known[fields["arg"]["name"]] = self._program.keep(name, tensor)
        outputs = [
            each["user_output"]["arg"]
            for each in module["signature"]["output_specs"]
            if "user_output" in each
        ]
        if len(inputs) != 1 or not outputs:
            raise BadInput(
                f"The program is no image classifier: it takes {len(inputs)} inputs, not one batch of images."
            )
        self._known[inputs[0]] = {"value": IMAGES}
        for node in graph["nodes"]:
            self._add(node)
        self._program.output = self._argument(_scores_among(outputs, module))["value"]
        return Exported(
            self._program, tuple(size.get("as_int") for size in graph["tensor_values"][inputs[0]]["sizes"])
        )

    def _add(self, node: dict[str, Any]) -> None:
        op = node["target"].removeprefix("torch.ops.aten.").removeprefix("_operator.")
        if op.startswith(_CHECKS) or op in _COMPARISONS:
            return
        if "higher_order" in op:
            raise BadInput(
                f"The program has a branch, a loop or a block such as no_grad ({op}). "
                "Load its class instead, as my_net.py:Net."
            )
        args = [self._argument(each["arg"]) for each in node["inputs"] if each.get("kind") != _BY_KEYWORD]
        kwargs = {
            each["name"]: self._argument(each["arg"])
            for each in node["inputs"]
            if each.get("kind") == _BY_KEYWORD
        }
        results = [self._argument(each) for each in node["outputs"]]
        results = results[0] if len(results) == 1 else results
        out = (
            [(each or {}).get("value", "") for each in results]
            if isinstance(results, list)
            else results["value"]
        )
        self._program.steps.append({"op": op, "args": args, "kwargs": kwargs, "out": out})

    def _argument(self, union: dict[str, Any]) -> Any:
        ((kind, content),) = union.items()
        match kind:
            case "name" | "as_name":
                return self._known.get(content, {"value": f"node/{content}"})
            case "as_tensor" | "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self._argument(content)
            case "as_tensors" | "as_sym_ints" | "as_sym_floats" | "as_optional_tensors":
                return list(map(self._argument, content))
            case "as_int" | "as_ints" | "as_bool" | "as_bools" | "as_string" | "as_strings":
                return content
            case "as_float":  # infinity is written as a word
                return float(content)
            case "as_floats":
                return list(map(float, content))
            case "as_none":
                return None
            case "as_scalar_type":
                return {"dtype": "float32" if _DTYPES[content] == "float16" else _DTYPES[content]}
            case "as_memory_format":
                return {"memory_format": _FORMATS[content]}
            case "as_layout":
                return {"layout": "strided"}
            case "as_device":
                return {"device": None}
        raise KeyError(kind)

    def _tensors(self, folder: str, old_name: str) -> State:
        if not (config := self._read(f"*data/{folder}/*_config.json")):  # before torch 2.9
            content = self._read(f"*data/{folder}/*.pt", f"serialized_{old_name}.pt")
            return dict(unpickle.load(io.BytesIO(content))) if content else {}
        found = {}
        for name, entry in json.loads(config)["config"].items():
            content, meta = self._read(f"*data/{folder}/{entry['path_name']}"), entry["tensor_meta"]
            if entry["use_pickle"]:
                found[name] = unpickle.load(io.BytesIO(content))
                continue
            sizes, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
            dtype = getattr(torch, _DTYPES[meta["dtype"]])
            flat = (
                torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)
            )
            found[name] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        return found

    def _read(self, *patterns: str) -> bytes:
        names = (name for name in self._archive.namelist() if any(fnmatch(name, each) for each in patterns))
        return next(map(self._archive.read, names), b"")

"""The model card: what the model is, how its input is prepared, and what was measured."""

import math
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

import pipeline
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import ALL_SPLIT
from pipeline.images.preprocessing import UINT8, Preprocess
from pipeline.system import environment
from stages.pack import templates
from stages.pack.choice import Choice
from stages.pack.triton import Names
from stages.report.tables import escaped, markdown_table

_MOST_LABELS = 20


def write(bundle: Bundle, choice: Choice, triton: Names | None, plan: dict[str, Any] | None) -> str:
    manifest, input_type = bundle.manifest, choice.config.input_type
    shape = ", ".join(map(str, bundle.preprocess.batch_shape(0, input_type)[1:]))
    return templates.render(
        "card.md",
        name=escaped(bundle.path.name),
        classes=manifest.architecture.classes,
        architecture=escaped(manifest.architecture.name),
        origin=_origin(manifest),
        version=pipeline.__version__,
        labels=_labels(manifest),
        config=choice.config,
        sha256=choice.onnx.sha256,
        input=f"{input_type}, of shape [batch, {shape}]",
        steps=_steps(bundle.preprocess, input_type),
        measured=_measured(choice),
        triton=triton,
        plan=plan,
        dali=environment.version("dali"),
    )


def _name(source: str) -> str:
    """Without the folders, which are nobody else's business."""
    path = PureWindowsPath(source)
    return escaped(path.name if path.anchor else source)


def _origin(manifest: Manifest) -> str:
    if not manifest.training:
        return f"loaded from {_name(manifest.source or 'a file')}"
    parent = "its published weights" if manifest.source == manifest.architecture.name else manifest.source
    how = f"fine-tuned from {_name(parent)}" if parent else "trained"
    data, epoch = _name(manifest.training["settings"]["data"]), manifest.training["best_epoch"]
    return f"{how} on {data}, with the weights of epoch {epoch}"


def _labels(manifest: Manifest) -> str:
    if not manifest.labels:
        return "The classes have no names, so `labels.txt` holds their numbers."
    names = manifest.labels.names
    more = f"; and {len(names) - _MOST_LABELS:,} more" * (len(names) > _MOST_LABELS)
    return f"Classes: {'; '.join(map(escaped, names[:_MOST_LABELS]))}{more}."


def _steps(preprocess: Preprocess, input_type: str) -> list[str]:
    def numbers(values: tuple[float, ...]) -> str:
        return ", ".join(f"{value:g}" for value in values)

    height, width = preprocess.size
    tall, wide = (math.floor(side / preprocess.crop_fraction) for side in preprocess.size)
    frame = f"{wide} pixels wide and {tall} high"
    how = {
        "crop": f"keeping its shape, until it just covers a frame {frame}",
        "pad": f"keeping its shape, until it just fits in a frame {frame}",
        "squash": f"whatever its shape, to {frame}",
    }[preprocess.resize]
    steps = [
        "Turn the image upright by its EXIF orientation, and make it 8-bit RGB.",
        f"Resize it, {how}, with Pillow's antialiased {preprocess.interpolation} filter.",
    ]
    if preprocess.resize != "squash" or (tall, wide) != (height, width):
        padding = f", padding with the colour {numbers(preprocess.pad_colour)}" * preprocess.may_pad
        steps.append(f"Take the centre, {width} wide and {height} high{padding}.")
    if input_type == UINT8:
        return [*steps, "Pass the RGB bytes as they are. The model normalises them."]
    return [
        *steps,
        f"Put the channels first, in {preprocess.channel_order.upper()} order, on a scale of 0 to "
        f"{preprocess.pixel_range}.",
        f"Subtract the mean ({numbers(preprocess.mean)}), and divide by the std ({numbers(preprocess.std)}).",
    ]


def _measured(choice: Choice) -> list[str]:
    blocks = []
    result = choice.evidence.result if choice.evidence else None
    if result is None:
        blocks.append("**This file has not been scored or timed.**")
    else:
        data, machine = result.data, result.environment
        split = "" if data["split"] == ALL_SPLIT else f" ({escaped(data['split'])})"
        hardware = ", ".join(
            [f"{machine['cpu']} ({machine['cpus']} CPUs)", *(gpu["name"] for gpu in machine["gpus"])]
        )
        shown = [row for row in result.ran if row.id == result.reference or row in choice.rows]
        versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items() if number)
        blocks += [
            f"On {data['images']:,} images of {_name(data['source'])}{split}, with the fingerprint "
            f"`{data['fingerprint'][:16]}`, on {result.created[:10]}. The machine: {escaped(hardware)}."
            + " The images have no labels, so **accuracy was not measured**."
            * (not data.get("labelled")),
            markdown_table([replace(result, rows=shown)]),
            f"A row is `kept` if it is shown to keep {100 * result.keep_accuracy:g}% of the top-1 of the "
            f"reference{f', {escaped(result.reference)}' if result.reference else ', which did not run'}. "
            "Brackets hold 95% intervals. Speeds are those of pipe's own runners and feeds, with "
            f"{escaped(versions)}.",
        ]
        if all(
            (row.engine, row.config.device.kind) != (choice.config.engine, choice.config.device.kind)
            for row in choice.rows
        ):
            blocks.append(f"**It has not been measured as it is packed, for {choice.config}.**")
    if check := choice.onnx.details.get("check"):
        blocks.append(
            f"When it was exported, its logits were within {check['relative_error']:.2%} of the reference's."
        )
    if found := choice.onnx.details.get("int8"):
        judged = found["judgement"]
        blocks.append(
            f"On {judged['images']:,} judging images, its int8 recipe kept about {judged['kept']:.1%} of "
            "fp32's top-1."
        )
    return blocks

"""One DALI graph for the CPU and the GPU. The device is its only difference."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pipeline.images import augmentation
from pipeline.images.augmentation import CUTOUT, MIRROR, PAD_CROP, RESIZED_CROP
from pipeline.images.preprocessing import FLOAT32, Preprocess

_FILTERS = {
    "bilinear": "INTERP_LINEAR",
    "bicubic": "INTERP_CUBIC",
    "lanczos": "INTERP_LANCZOS3",
    "nearest": "INTERP_NN",
}


def serialized(
    source: str, preprocess: Preprocess, batch_size: int, input_type: str, *, on_gpu: bool
) -> bytes:
    """For a server: from encoded files, in the input of this name, to the model's input. It needs no GPU."""
    from nvidia.dali import Pipeline, fn, types

    with _without_origins(), (pipeline := Pipeline(batch_size=batch_size, num_threads=1, device_id=None)):
        files = fn.external_source(name=source, dtype=types.UINT8, ndim=1)
        images = decoded(files, preprocess, {}, encoded=True, fitted=False, on_gpu=on_gpu)
        pipeline.set_outputs(normalized(images, preprocess, {}, "CHW") if input_type == FLOAT32 else images)
    return bytes(pipeline.serialize())


@contextmanager
def _without_origins() -> Iterator[None]:
    """DALI would store this machine's paths with each operator. Its only switch is private."""
    from nvidia.dali._utils import dali_trace

    was_on = dali_trace.is_tracing_enabled()
    dali_trace.set_tracing(enabled=False)
    try:
        yield
    finally:
        dali_trace.set_tracing(enabled=was_on)


def decoded(
    source: Any,
    preprocess: Preprocess,
    drawn: dict[str, Any],
    *,
    encoded: bool,
    fitted: bool,
    on_gpu: bool,
) -> Any:
    """From encoded files or HWC pictures, which may be `fitted` to its size already, to RGB bytes.

    `drawn` has a node for each kind of augmentation.
    """
    from nvidia.dali import fn, types

    if encoded:
        shape = fn.peek_image_shape(source)  # like the decoder, it follows the EXIF orientation
        # Without fancy upsampling, nvJPEG's chroma differs from libjpeg's, and so from Pillow's.
        pictures = fn.decoders.image(source, device="mixed" if on_gpu else "cpu", jpeg_fancy_upsampling=True)
    else:
        shape = source.shape()
        pictures = source.gpu() if on_gpu else source
    if RESIZED_CROP in drawn:
        pictures = _resized_crop(pictures, shape, drawn[RESIZED_CROP], preprocess)
    elif not fitted:
        pictures = _fit(pictures, shape[0], shape[1], preprocess)
    if PAD_CROP in drawn:
        pictures = _padded_window(pictures, drawn[PAD_CROP], preprocess)
    if CUTOUT in drawn:
        hole = fn.cast(drawn[CUTOUT], dtype=types.FLOAT)
        colour = list(map(float, preprocess.pad_colour))
        pictures = fn.erase(pictures, anchor=hole[:2], shape=hole[2:], axis_names="HW", fill_value=colour)
    return pictures


def normalized(pictures: Any, preprocess: Preprocess, drawn: dict[str, Any], layout: str) -> Any:
    from nvidia.dali import fn, types

    if preprocess.channel_order == "bgr":
        pictures = fn.color_space_conversion(pictures, image_type=types.RGB, output_type=types.BGR)
    mean, std = preprocess.in_grey_levels()
    return fn.crop_mirror_normalize(
        pictures,
        mean=mean.tolist(),
        std=std.tolist(),
        mirror=drawn.get(MIRROR, 0),
        dtype=types.FLOAT,
        output_layout=layout,
    )


def _padded_window(pictures: Any, start: Any, preprocess: Preprocess) -> Any:
    from nvidia.dali import fn

    return fn.slice(
        pictures,
        start=start,
        shape=list(preprocess.size),
        axis_names="HW",
        out_of_bounds_policy="pad",
        fill_values=list(preprocess.pad_colour),
    )


def _resized_crop(pictures: Any, shape: Any, drawn: Any, preprocess: Preprocess) -> Any:
    from nvidia.dali import fn, math, types

    sides = fn.cast(shape, dtype=types.FLOAT)
    top, left, tall, wide = augmentation.window(sides[0], sides[1], drawn, smaller=math.min)
    return fn.resize(
        pictures,
        size=[float(side) for side in preprocess.size],
        roi_start=fn.stack(top, left),
        roi_end=fn.stack(top + tall, left + wide),
        interp_type=getattr(types, _FILTERS[preprocess.interpolation]),
    )


def _fit(pictures: Any, height: Any, width: Any, preprocess: Preprocess) -> Any:
    from nvidia.dali import fn, math, types

    def pair(rows: Any, columns: Any) -> Any:
        return fn.cast(fn.stack(rows, columns), dtype=types.FLOAT)

    rows, columns = preprocess.axes(height, width, larger=math.max)
    resized, start = pair(rows.resized, columns.resized), pair(rows.start, columns.start)
    interpolation = getattr(types, _FILTERS[preprocess.interpolation])
    if preprocess.may_pad:
        whole = fn.resize(pictures, size=resized, interp_type=interpolation)
        return _padded_window(whole, fn.cast(start, dtype=types.INT32), preprocess)
    # One resize of the window, placed in source pixels. DALI's own resize and centre crop round
    # otherwise than torchvision does, which shifts the picture and changes one label in twenty.
    size = [float(side) for side in preprocess.size]
    step = pair(height, width) / resized
    end = start + types.Constant(size, dtype=types.FLOAT, device="cpu")
    return fn.resize(
        pictures, size=size, roi_start=start * step, roi_end=end * step, interp_type=interpolation
    )

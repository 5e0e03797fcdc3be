"""The DALI graph, which is the same for the CPU and the GPU but for the device of its operators."""

import warnings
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
    """Serialise a graph for a server, from image files in the input `source` to the model's input.

    This needs no GPU.
    """
    from nvidia.dali import Pipeline, fn, types

    with (
        _without_source_paths(),
        warnings.catch_warnings(record=True),  # DALI overrides any filter to call the aliases deprecated
        (pipeline := Pipeline(batch_size=batch_size, num_threads=1, device_id=None)),
    ):
        files = fn.external_source(name=source, dtype=types.UINT8, ndim=1)
        # From 2.2 on these are aliases. Before, as in Triton 26.03 to 26.06, only they follow EXIF.
        decoders = fn.experimental
        images = decoded(files, preprocess, {}, encoded=True, fitted=False, on_gpu=on_gpu, decoders=decoders)
        pipeline.set_outputs(normalized(images, preprocess, {}, "CHW") if input_type == FLOAT32 else images)
    return bytes(pipeline.serialize())


@contextmanager
def _without_source_paths() -> Iterator[None]:
    """Stop DALI from storing this machine's source paths in the graph. The only switch is private."""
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
    params: dict[str, Any],
    *,
    encoded: bool,
    fitted: bool,
    on_gpu: bool,
    decoders: Any = None,
) -> Any:
    """Decode, resize, crop and augment, giving RGB bytes at the model's size.

    `source` has `encoded` files or HWC pixels, which may be `fitted` to that size already. `params` has a
    node for each kind of augmentation. `decoders` is the module of DALI's to decode with, if not `fn`.
    """
    from nvidia.dali import fn, types

    if encoded:
        module = decoders or fn
        shape = module.peek_image_shape(source)  # like the decoder, it follows the EXIF orientation
        # Without fancy upsampling, nvJPEG's chroma differs from libjpeg's, and so from Pillow's.
        images = module.decoders.image(
            source, device="mixed" if on_gpu else "cpu", jpeg_fancy_upsampling=True
        )
    else:
        shape = source.shape()
        images = source.gpu() if on_gpu else source
    if RESIZED_CROP in params:
        images = _resized_crop(images, shape, params[RESIZED_CROP], preprocess)
    elif not fitted:
        images = _resize_and_crop(images, shape[0], shape[1], preprocess)
    if PAD_CROP in params:
        images = _crop_with_padding(images, params[PAD_CROP], preprocess)
    if CUTOUT in params:
        hole = fn.cast(params[CUTOUT], dtype=types.FLOAT)
        color = list(map(float, preprocess.pad_color))
        images = fn.erase(images, anchor=hole[:2], shape=hole[2:], axis_names="HW", fill_value=color)
    return images


def normalized(images: Any, preprocess: Preprocess, params: dict[str, Any], layout: str) -> Any:
    from nvidia.dali import fn, types

    if preprocess.channel_order == "bgr":
        images = fn.color_space_conversion(images, image_type=types.RGB, output_type=types.BGR)
    mean, std = preprocess.mean_std_255()
    return fn.crop_mirror_normalize(
        images,
        mean=mean.tolist(),
        std=std.tolist(),
        mirror=params.get(MIRROR, 0),
        dtype=types.FLOAT,
        output_layout=layout,
    )


def _crop_with_padding(images: Any, start: Any, preprocess: Preprocess) -> Any:
    from nvidia.dali import fn

    return fn.slice(
        images,
        start=start,
        shape=list(preprocess.size),
        axis_names="HW",
        out_of_bounds_policy="pad",
        fill_values=list(preprocess.pad_color),
    )


def _resized_crop(images: Any, shape: Any, params: Any, preprocess: Preprocess) -> Any:
    from nvidia.dali import fn, math, types

    sides = fn.cast(shape, dtype=types.FLOAT)
    top, left, height, width = augmentation.crop_box(sides[0], sides[1], params, minimum=math.min)
    return fn.resize(
        images,
        size=[float(side) for side in preprocess.size],
        roi_start=fn.stack(top, left),
        roi_end=fn.stack(top + height, left + width),
        interp_type=getattr(types, _FILTERS[preprocess.interpolation]),
    )


def _resize_and_crop(images: Any, height: Any, width: Any, preprocess: Preprocess) -> Any:
    from nvidia.dali import fn, math, types

    def pair(rows: Any, columns: Any) -> Any:
        return fn.cast(fn.stack(rows, columns), dtype=types.FLOAT)

    rows, columns = preprocess.axes(height, width, maximum=math.max)
    resized = pair(rows.resized, columns.resized)
    start = pair(rows.start, columns.start)
    interpolation = getattr(types, _FILTERS[preprocess.interpolation])
    if preprocess.may_pad:
        uncropped = fn.resize(images, size=resized, interp_type=interpolation)
        return _crop_with_padding(uncropped, fn.cast(start, dtype=types.INT32), preprocess)
    # Resize only the part that the crop keeps. DALI's own resize and centre crop round differently from
    # torchvision's, which shifts the image and changes one label in twenty.
    size = [float(side) for side in preprocess.size]
    scale = pair(height, width) / resized
    end = start + types.Constant(size, dtype=types.FLOAT, device="cpu")
    return fn.resize(
        images, size=size, roi_start=start * scale, roi_end=end * scale, interp_type=interpolation
    )

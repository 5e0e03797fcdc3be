"""The SIMD feed: Pillow's decoders and filters, with the resize done by vector instructions."""

import importlib.util
import math

import numpy as np
from PIL import Image

from pipeline.errors import Unavailable
from pipeline.feeds.pillow import PillowFeed, source_window
from pipeline.images.augmentation import AugmentParams
from pipeline.images.preprocessing import Pixels

_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}


class SimdFeed(PillowFeed):
    """Padding, `nearest` and augmentation are Pillow's own."""

    @staticmethod
    def require() -> None:
        if not importlib.util.find_spec("cykooz_resizer"):
            raise Unavailable("The simd feed needs `pip install cykooz.resizer`. Or use --feed pillow.")

    def _fit(self, picture: Image.Image, drawn: AugmentParams) -> Pixels:
        import cykooz_resizer as simd

        preprocess = self.preprocess
        if drawn or preprocess.may_pad or preprocess.interpolation not in _FILTERS:
            return super()._fit(picture, drawn)
        left, top, right, bottom = source_window(picture, preprocess)
        # It adds these up again, and refuses a box that ends a rounding error outside the picture.
        box = simd.CropBox(left, top, _span(left, right), _span(top, bottom))
        kernel = simd.ResizeAlg.convolution(simd.FilterType[_FILTERS[preprocess.interpolation]])
        fitted = Image.new("RGB", preprocess.size[::-1])
        simd.Resizer().resize_pil(picture, fitted, simd.ResizeOptions(kernel, crop_box=box))
        return np.asarray(fitted)


def _span(start: float, end: float) -> float:
    return end - start if start + (end - start) <= end else math.nextafter(end - start, 0)

"""The DALI feed: decodes on the GPU for an engine on CUDA, and with DALI's CPU operators otherwise."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from pipeline import events
from pipeline.data.dataset import Dataset, Indices
from pipeline.errors import Unavailable, is_out_of_memory, summarize
from pipeline.feeds.base import Batch, CudaImages, Feed, Group, Images, is_fitted
from pipeline.feeds.dali_graph import decoded, normalized
from pipeline.feeds.decoder_fallback import bytes_for_dali, uncompressed
from pipeline.images.augmentation import AugmentParams
from pipeline.images.preprocessing import FLOAT32, Pixels, Preprocess
from pipeline.images.reading import UnreadableImage
from pipeline.system import environment
from pipeline.system.devices import Device

_BATCHES_AHEAD = 2


class DaliFeed(Feed):
    """Hands DALI each batch itself, since DALI's readers wrap or pad the last one."""

    def __init__(
        self, dataset: Dataset, preprocess: Preprocess, batch_size: int, device: Device, workers: int
    ) -> None:
        super().__init__(dataset, preprocess, batch_size, device, workers)
        self._on_gpu = device.kind == "cuda"
        self._idle_pipelines: dict[tuple[str, ...], Any] = {}

    @staticmethod
    def require() -> None:
        if not environment.version("dali"):
            raise Unavailable(
                "DALI is not installed. On Linux run `pip install nvidia-dali-cuda120`; Windows and macOS "
                "have no DALI, so use --feed pillow there."
            )

    @property
    def decodes_on(self) -> str:
        return "gpu" if self._on_gpu else "cpu"

    @property
    def _is_hwc(self) -> bool:
        return self.channels_last and not self._on_gpu

    def _batches(self, groups: list[Group]) -> Iterator[Batch]:
        if not groups:
            return
        draws = groups[0].draws
        # A pass that is abandoned takes its pipeline with it, along with the batches still inside.
        pipeline = self._idle_pipelines.pop(tuple(draws), None) or self._build(draws)
        inside: deque[dict[int, UnreadableImage]] = deque()
        done, distrust_until = 0, 0
        while done < len(groups):
            try:
                for ahead in range(done + len(inside), min(done + _BATCHES_AHEAD + 1, len(groups))):
                    samples, unreadable = self._samples(
                        groups[ahead].indices, distrust=ahead < distrust_until
                    )
                    pipeline.feed_input("source", samples)
                    for kind, rows in groups[ahead].draws.items():
                        pipeline.feed_input(kind, rows)
                    pipeline.schedule_run()
                    inside.append(unreadable)
                (output,) = pipeline.outputs()
            except RuntimeError as error:
                if done < distrust_until or is_out_of_memory(error):
                    raise
                # One file with a sound header and a broken body ruins the pipeline. Pillow can name it.
                self.decoder_failures += 1
                events.warn(f"DALI failed on a batch, so Pillow decodes it instead ({summarize(error)}).")
                pipeline, distrust_until = self._build(draws), done + _BATCHES_AHEAD + 1
                inside.clear()
                continue
            yield Batch(self._images(output.as_tensor()), groups[done].indices, inside.popleft())
            done += 1
        self._idle_pipelines[tuple(draws)] = pipeline

    def _build(self, draws: AugmentParams) -> Any:
        pipeline = self.define(draws, self.device.index if self._on_gpu else None)
        pipeline.build()
        return pipeline

    def define(self, draws: AugmentParams, gpu: int | None) -> Any:
        """The graph. With no `gpu`, one for a GPU can be serialised, but not built."""
        from nvidia.dali import Pipeline, fn, types

        encoded = isinstance(self.dataset.images, list)
        pipeline = Pipeline(
            batch_size=self.batch_size,
            num_threads=self.workers,
            device_id=gpu,
            prefetch_queue_depth=1,  # each batch is scheduled by hand
            exec_dynamic=True,  # outputs stay valid for as long as they are held
        )
        with pipeline:
            layout = {"ndim": 1} if encoded else {"ndim": 3, "layout": "HWC"}
            source = fn.external_source(name="source", dtype=types.UINT8, **layout)
            drawn = {kind: fn.external_source(name=kind, ndim=rows.ndim - 1) for kind, rows in draws.items()}
            fitted = is_fitted(self.dataset, self.preprocess)
            images = decoded(
                source, self.preprocess, drawn, encoded=encoded, fitted=fitted, on_gpu=self._on_gpu
            )
            if self.input_type == FLOAT32:
                images = normalized(images, self.preprocess, drawn, "HWC" if self._is_hwc else "CHW")
            pipeline.set_outputs(images)
        return pipeline

    def _samples(
        self, indices: Indices, *, distrust: bool
    ) -> tuple[Pixels | list[Pixels], dict[int, UnreadableImage]]:
        if not isinstance(self.dataset.images, list):
            return self.dataset.images[indices], {}
        samples, unreadable = [], {}
        for index in indices:
            try:
                content = bytes_for_dali(self.dataset.images[index], self.preprocess, distrust=distrust)
            except UnreadableImage as error:
                content, unreadable[int(index)] = uncompressed(Image.new("RGB", (8, 8))), error
            samples.append(np.frombuffer(content, np.uint8))
        return samples, unreadable

    def _images(self, tensor: Any) -> Images:
        if self._on_gpu:  # outputs() without a stream has already waited for the GPU
            return CudaImages(tensor.data_ptr(), tuple(tensor.shape()), tensor)
        return np.asarray(tensor).transpose(0, 3, 1, 2) if self._is_hwc else np.asarray(tensor)

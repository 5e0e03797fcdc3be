"""A new head on an ONNX backbone, which ONNX Runtime runs and which cannot be trained."""

import numpy as np
import onnx
import torch
from torch import Tensor

from pipeline.convert import onnx_head
from pipeline.models.graph_classifier import HEAD_KEYS, GraphClassifier
from pipeline.models.state_dicts import State
from pipeline.onnx_io.ort_session import open_session, run_batches


class OnnxClassifier(GraphClassifier):
    def __init__(self, backbone: onnx.ModelProto, image_shape: tuple[int, ...], classes: int) -> None:
        threads = torch.get_num_threads()
        session = open_session(backbone.SerializeToString(), threads=threads)
        example = run_batches(session, [np.zeros((1, *image_shape), np.float32)])
        super().__init__(example.shape[1], classes)
        self._backbone = backbone
        self._session = session
        self._threads = threads

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def features(self, images: Tensor) -> Tensor:
        if self._threads != torch.get_num_threads():  # a run sets them after it has made the model
            self._threads = torch.get_num_threads()
            self._session = open_session(self._backbone.SerializeToString(), threads=self._threads)
        features = run_batches(self._session, [images.contiguous().cpu().numpy()])
        return torch.from_numpy(features).to(images.device)

    def serialize(self, state: State) -> bytes:
        weight, bias = (state[key].cpu().numpy() for key in HEAD_KEYS)
        content: bytes = onnx_head.with_head(self._backbone, weight, bias).SerializeToString()
        return content

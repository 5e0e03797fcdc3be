"""An exponential moving average of a model's weights and batch-norm statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pipeline.models import state_dicts

_WARMUP_STEPS = 10  # as in TensorFlow: the average then spans about a tenth of the steps so far


class WeightAverage:
    """Applies the update of torch's AveragedModel to a state dict.

    AveragedModel itself copies the model and pairs tensors by position. An ONNX backbone cannot be copied,
    and a copied graph may list its tensors in another order.
    """

    def __init__(self, model: nn.Module, max_decay: float) -> None:
        self._model = model
        self._max_decay = max_decay
        self._mask_keys = state_dicts.mask_keys(model)  # averaging infinities gives NaN
        self.weights = _copy_of_weights(model)

    def update(self, earlier_steps: int) -> None:
        """Add the model's weights. The first step replaces the average, so no random weights stay in it."""
        averages: list[Tensor] = []
        latest: list[Tensor] = []
        for key, tensor in self._model.state_dict().items():
            if tensor.is_floating_point() and key not in self._mask_keys:
                averages.append(self.weights[key])
                latest.append(tensor)
            else:
                self.weights[key].copy_(tensor)
        decay = min(self._max_decay, earlier_steps / (earlier_steps + _WARMUP_STEPS))
        get_ema_multi_avg_fn(decay)(averages, latest, earlier_steps)

    def restart(self) -> None:
        """Make the model's present weights the average."""
        self.weights = _copy_of_weights(self._model)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights, and afterwards its own again."""
        unaveraged = _copy_of_weights(self._model)
        state_dicts.load(self._model, self.weights)
        try:
            yield
        finally:
            state_dicts.load(self._model, unaveraged)


def _copy_of_weights(model: nn.Module) -> dict[str, Tensor]:
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}

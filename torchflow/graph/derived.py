"""Weights that are a function of the caller's tensors, and follow in-place updates of those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchflow.torch_compat import get_update_count


class DerivedWeight:
    """The value of `function(*sources)`. Each source is a tensor or another `DerivedWeight`.

    A trainable value is computed on every evaluation, so that each backward pass has its own
    autograd graph. Any other is cached until a source changes.
    """

    def __init__(self, function: Callable[..., Tensor], *sources: "WeightSource") -> None:
        self._function, self._sources = function, sources
        self._cache: tuple[list[Tensor], list[Any], Tensor] | None = None

    def compute_value(self) -> Tensor:
        """Return the value for the current contents of the sources."""
        inputs = [evaluate_weight(source) for source in self._sources]
        if self._cache is not None:
            cached_inputs, versions, value = self._cache
            if all(map(_is_unchanged, inputs, cached_inputs, versions)):
                return value
        self._cache = None
        if any(map(is_trainable, inputs)):
            return self._function(*inputs)
        # Autograd could not use a cached inference tensor later. Leaving inference mode also
        # enables gradients, which detects a `function` that has parameters of its own.
        is_inference = torch.is_inference_mode_enabled() and any(map(Tensor.is_inference, inputs))
        with torch.inference_mode(is_inference):
            value = self._function(*inputs)
        if not value.requires_grad:
            self._cache = inputs, [_get_version(each) for each in inputs], value
        return value

    @property
    def is_trainable(self) -> bool:
        """Whether a source is trainable, or `function` has parameters."""
        if any(map(is_trainable, self._sources)):
            return True
        self.compute_value()
        return self._cache is None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function, *self._sources)


type WeightSource = Tensor | DerivedWeight


def evaluate_weight(source: WeightSource) -> Tensor:
    return source.compute_value() if isinstance(source, DerivedWeight) else source


def is_trainable(source: WeightSource) -> bool:
    if isinstance(source, DerivedWeight):
        return source.is_trainable
    return source.requires_grad or isinstance(source, torch.nn.Parameter)


def _get_version(tensor: Tensor) -> int | Tensor:
    """Return the count of in-place updates, or a copy of an inference tensor, which has none."""
    return tensor.clone() if tensor.is_inference() else get_update_count(tensor)


def _is_unchanged(tensor: Tensor, cached: Tensor, version: int | Tensor) -> bool:
    if tensor is not cached or tensor.requires_grad:
        return False
    if isinstance(version, Tensor):
        return tensor.layout == torch.strided and tensor.equal(version)
    return get_update_count(tensor) == version

"""Attaches known gradients to log-determinants, for both modes of autograd."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from torchflow.errors import InputError
from torchflow.gaussian.components import ComponentSet, Evaluation
from torchflow.torch_compat import unpack_primals


def attach_gradients(components: ComponentSet, evaluation: Evaluation) -> Tensor:
    """Return the values of `evaluation` as a function of the weights and shifts of `components`."""
    device, label = components.weight.device, components.nodes.label
    value = evaluation.value.to(device)
    if evaluation.gradients is None:
        return value
    inputs = torch.cat((components.weight, components.shift))
    gradient = torch.cat(evaluation.gradients).to(device)
    label = torch.cat((label[components.graph.edges[0]], label))
    return _Linearization.apply(inputs, value, gradient, label)


class _Linearization(torch.autograd.Function):
    """`value`, whose entry `label[i]` has the derivative `gradient[i]` in `inputs[i]`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(inputs: Tensor, value: Tensor, gradient: Tensor, label: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, value_gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, _, gradient, label = ctx.saved_tensors
        return value_gradient[label] * _NoDerivative.apply(gradient, inputs), None, None, None

    @staticmethod
    def jvp(ctx: Any, inputs_dot: Tensor, *_: Tensor) -> Tensor:
        with unpack_primals(ctx) as (inputs, value, gradient, label):
            terms = inputs_dot * _NoDerivative.apply(gradient, inputs)
            return torch.zeros_like(value).index_add(0, label, terms)


class _NoDerivative(torch.autograd.Function):
    """Marks `gradient` as a function of `inputs`, so that a second derivative is not silently 0."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, inputs: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise InputError(
            "a log-determinant has no second derivatives on a large component; use a first-order "
            "optimizer, or torch.linalg.slogdet of the dense matrix"
        )

    jvp = backward

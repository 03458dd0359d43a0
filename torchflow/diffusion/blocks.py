"""Converts the node values of a call to one block, runs its tasks, and restores the shape."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Self

import torch
from torch import Tensor

from torchflow.diffusion.methods import Parameters, Task
from torchflow.electrical.laplacian_operator import as_block, get_column_count
from torchflow.errors import InputError
from torchflow.graph import GraphInput
from torchflow.graph.arguments import check_node_data
from torchflow.graph.batch import GraphBatch
from torchflow.progress import Callback, Progress
from torchflow.torch_compat import call_detached, is_transform_active, reduce_vmap_by_maximum


@dataclass(frozen=True, eq=False)
class DiffusionBlock:
    """The float64 block of a call's node values, with a row for each node of each weight column."""

    block: Tensor
    parameters: Parameters
    batch: GraphBatch
    shape: tuple[int, ...]  # of the result
    dtype: torch.dtype
    has_column_parameters: bool

    @classmethod
    def from_input(
        cls, graph_input: GraphInput, x: Any, parameter: Any = 0, name: str = "", limit: float = 0
    ) -> Self:
        """Check `x`, and that the argument `name` is from 0 to `limit`, in one transfer."""
        values = graph_input.convert_argument(x, "x")
        parameters = graph_input.convert_argument(parameter, name).double()
        total = reduce_vmap_by_maximum(values.detach().sum(dtype=torch.float64))
        numbers = torch.cat((parameters.flatten(), total[None]))
        *parameter_values, total_value = call_detached(Tensor.tolist, numbers)
        is_valid = values.ndim in (1, 2) and len(values) == graph_input.graph.num_nodes
        if not (is_valid and math.isfinite(total_value)):
            check_node_data(graph_input, values, "x")
        is_in_range = all(0 <= value <= limit for value in parameter_values)
        if parameters.ndim > 2 or not (parameter_values and is_in_range):
            raise InputError(f"{name} must be a number from 0 to {limit} or a list of such numbers")

        batch = GraphBatch(graph_input.graph, get_column_count(weight=graph_input.weight))
        column_count = get_column_count(weight=graph_input.weight, x=values, **{name: parameters})
        shape = (
            *parameters.shape[:1],
            len(values),
            *([] if column_count is None else [column_count]),
        )
        is_per_column = parameters.ndim == 2 and batch.num_columns is None
        if batch.num_columns is not None:
            block = batch.stack(values.double())[:, None]
        elif is_per_column:
            block = as_block(values.double()).expand(-1, parameters.shape[1])
            block = block.repeat(1, len(parameters)) if len(parameters) > 1 else block
        else:
            block = as_block(values.double())
        vector = Parameters(parameters.flatten(), parameter_values, is_per_column)
        dtype = graph_input.get_result_dtype(x, parameter)
        return cls(block, vector, batch, shape, dtype, parameters.ndim == 2)

    def run_tasks(self, tasks: Iterable[Task], callback: Callback | None) -> Tensor:
        """Return the (p, rows, columns) results, in the order of the parameters."""
        tasks, step_counter = list(tasks), count(1)

        def report_progress(task_index: int, fraction: float) -> None:
            if callback:
                callback(Progress(next(step_counter), (task_index + fraction) / len(tasks)))

        order = [i for indices, _ in tasks for i in indices]
        is_sorted, per_column = order == sorted(order), self.parameters.per_column
        if len(tasks) == 1 and is_sorted:
            return tasks[0][1](self.block, partial(report_progress, 0))
        results = [
            run(self.block[:, indices] if per_column else self.block, partial(report_progress, i))
            for i, (indices, run) in enumerate(tasks)
        ]
        axis, inverse_order = 2 * per_column, self.batch.graph.edges.new_tensor(order).argsort()
        return torch.cat(results, axis).index_select(axis, inverse_order)

    def clamp_negative_errors(self, result: Tensor) -> Tensor:
        """Clamp the columns that started non-negative to 0, with no effect on the gradient."""
        if not len(self.block):
            return result
        minimum = self.block.detach().amin(0)
        lower_bound = torch.where(minimum < 0, -math.inf, 0.0)
        if is_transform_active(result):
            return result + (lower_bound - result.detach()).clamp(min=0)
        result.detach().clamp_(min=lower_bound)
        return result

    def restore_shape(self, result: Tensor) -> Tensor:
        """Return the result of `run_tasks` in the caller's shape and dtype."""
        if self.parameters.per_column:
            result = result[0].unflatten(1, (self.shape[0], -1)).movedim(1, 0)
        elif self.batch.num_columns is not None:
            result = self.batch.unstack(result[:, :, 0].T).movedim(1, 0)
            if self.has_column_parameters:  # every copy has diffused with every parameter
                result = result.unflatten(0, (self.shape[0], -1)).diagonal(0, 1, 3)
        return result.reshape(self.shape).to(self.dtype)

"""Turns an elementwise torch formula into one Triton kernel, so that it is written only once."""

import linecache
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.overrides import TorchFunctionMode

type Formula = Callable[..., Sequence[Tensor]]

# The operations that a formula may use, by torch's names without underscores
EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "rsub": "{1} - {0}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rdiv": "{1} / {0}",
    "addcmul": "{0} + {1} * {2}",
    "lerp": "{0} + {2} * ({1} - {0})",
    "reciprocal": "1 / {0}",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "log": "tl.log({0})",
    "exp": "tl.exp({0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "invert": "{0} == 0",
    "double": "{0}.to(tl.float64)",
    "where": "tl.where({0}, {1}, {2})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "fmax": "tl.where(({0} > {1}) | ({1} != {1}), {0}, {1})",
    "fmin": "tl.where(({0} < {1}) | ({1} != {1}), {0}, {1})",
}
EXPRESSIONS["nan_to_num"] = (  # with all three replacements
    "tl.where({0} != {0}, {1}, tl.where(tl.abs({0}) < float('inf'), {0}, "
    "tl.where({0} > 0, {2}, {3})))"
)
EXPRESSIONS |= {"clamp_min": EXPRESSIONS["maximum"], "clamp_max": EXPRESSIONS["minimum"]}


class _Tracer(TorchFunctionMode):
    """Records each operation as a line of Triton."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.lines: list[str] = []
        self.names = {tensor: f"x{index}" for index, tensor in enumerate(inputs)}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = function.__name__.strip("_")
        if kwargs or operation not in EXPRESSIONS:
            raise NotImplementedError(f"a fused formula cannot use {operation} with {kwargs=}")
        tensors = [each for each in args if isinstance(each, Tensor)]
        # Triton would round a bare constant to float32.
        dtype = "tl.float32" if any(t.dtype == torch.float32 for t in tensors) else "tl.float64"
        operands = [
            self.names[each]
            if isinstance(each, Tensor)
            else f"tl.full((1,), float('{float(each)}'), {dtype})"
            for each in args
        ]
        result, name = function(*args), f"t{len(self.lines)}"
        self.lines.append(f"{name} = {EXPRESSIONS[operation].format(*operands)}")
        self.names[result] = name
        return result


@cache
def compile_formula(
    formula: Formula, dtypes: tuple[torch.dtype, ...]
) -> tuple[Any, list[torch.dtype]]:
    """Return the kernel for inputs of these `dtypes`, and the dtypes of its outputs.

    Its arguments are the contiguous outputs, the inputs, each input's row and column stride, the
    number of columns, and the number of elements. An output may be the same tensor as an input.
    """
    inputs = [torch.ones(1, dtype=dtype, device="cpu") for dtype in dtypes]
    with _Tracer(inputs) as tracer:
        outputs = formula(*inputs)
    reads, writes = range(len(inputs)), range(len(outputs))
    parameters = [
        *(f"out{i}" for i in writes),
        *(f"in{i}" for i in reads),
        *(f"{axis}_stride{i}" for i in reads for axis in ("row", "column")),
    ]
    name = formula.__name__.strip("_")
    lines = [
        f"def {name}({', '.join(parameters)}, k, size, BLOCK: tl.constexpr):",
        "index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)",
        "row, column, inside = index // k, index % k, index < size",
        *(
            f"x{i} = tl.load(in{i} + row * row_stride{i} + column * column_stride{i}, inside, 1)"
            for i in reads
        ),
        *tracer.lines,
        *(f"tl.store(out{i} + index, {tracer.names[outputs[i]]}, inside)" for i in writes),
    ]
    # Triton reads a kernel's source with `inspect`, which looks in `linecache`.
    source, filename = "\n    ".join(lines) + "\n", f"<{formula.__module__}.{name} for {dtypes}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    # One compilation serves all sizes, strides and alignments.
    kernel = triton.jit(namespace[name], do_not_specialize=[*parameters, "size"])
    return kernel, [each.dtype for each in outputs]

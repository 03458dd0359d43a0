"""A Numba type for a row of a block, held in SIMD registers.

LLVM vectorises a loop over a few columns badly, and keeps its sums in memory. With these types a
kernel is written once, as if for one column, and is compiled for each width:

    x = view_rows(block, width)  # `width` is a tuple: its length is known to the compiler
    x[i] += 2.0 * x[j]           # one vector load, multiply, add and store

Nothing is bounds-checked, and the block must outlive the view.
"""

import operator
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


class SimdVector(types.Type):
    def __init__(self, dtype: types.Float, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"SimdVector({dtype}, {width})")


class SimdRowView(types.Type):
    def __init__(self, vector_type: SimdVector) -> None:
        self.vector_type = vector_type
        super().__init__(f"SimdRowView({vector_type})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        scalar = manager.lookup(vector_type.dtype).get_value_type()
        # One lane is a scalar, so that LLVM can vectorise a loop over its rows.
        vector = ir.VectorType(scalar, vector_type.width) if vector_type.width > 1 else scalar
        super().__init__(manager, vector_type, vector)


@register_model(SimdRowView)
class _SimdRowViewModel(models.StructModel):
    def __init__(self, manager: Any, view: SimdRowView) -> None:
        members = [("start", types.CPointer(view.vector_type.dtype)), ("stride", types.intp)]
        super().__init__(manager, view, members)


def _cast_to_vector(context: Any, builder: Any, value: Any, source: Any, target: SimdVector) -> Any:
    """Broadcast a scalar to every lane, or cast a vector to the precision of `target`."""
    vector = context.get_value_type(target)
    if not isinstance(source, SimdVector):
        scalar = context.cast(builder, value, source, target.dtype)
        if target.width == 1:
            return scalar
        single = builder.insert_element(vector(None), scalar, ir.IntType(32)(0))
        return builder.shuffle_vector(
            single, single, ir.VectorType(ir.IntType(32), target.width)(None)
        )
    if source == target:
        return value
    return (builder.fpext if target.dtype == types.float64 else builder.fptrunc)(value, vector)


@intrinsic
def view_columns(_: Any, block: Any, width: Any, first: Any, stride: Any) -> Any:
    """View `len(width)` columns, starting at `first`, of a block with the row stride `stride`."""
    view = SimdRowView(SimdVector(block.dtype, len(width)))
    return view(block, width, types.intp, types.intp), _generate_view


@intrinsic
def view_rows(_: Any, block: Any, width: Any) -> Any:
    """View all columns of a block that has exactly `len(width)` of them."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, stride = cgutils.intp_t(0), cgutils.intp_t(len(width))
        return _generate_view(context, builder, signature, (*args, first, stride))

    return SimdRowView(SimdVector(block.dtype, len(width)))(block, width), generate_code


def _generate_view(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    packed = context.make_helper(builder, signature.return_type)
    packed.start, packed.stride = builder.gep(data, [args[2]]), args[3]
    return packed._getvalue()


def _get_row_address(context: Any, builder: Any, view: SimdRowView, packed: Any, row: Any) -> Any:
    fields = context.make_helper(builder, view, packed)
    element = builder.gep(fields.start, [builder.mul(row, fields.stride)])
    return builder.bitcast(element, context.get_value_type(view.vector_type).as_pointer())


# Operators are lowered directly. Numba would compile a function for each use of an `overload`.
@type_callable(operator.getitem)
def _type_load(_: Any) -> Any:
    return lambda view, row: (
        view.vector_type(view, types.intp) if isinstance(view, SimdRowView) else None
    )


@lower_builtin(operator.getitem, SimdRowView, types.intp)
def _load_row(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(_get_row_address(context, builder, signature.args[0], *args), align=4)


@type_callable(operator.setitem)
def _type_store(_: Any) -> Any:
    return lambda view, row, value: (
        types.none(view, types.intp, value) if isinstance(view, SimdRowView) else None
    )


@lower_builtin(operator.setitem, SimdRowView, types.intp, types.Any)
def _store_row(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    view, _, value = signature.args
    vector = _cast_to_vector(context, builder, args[2], value, view.vector_type)
    builder.store(vector, _get_row_address(context, builder, view, *args[:2]), align=4)
    return context.get_dummy_value()


@intrinsic
def prefetch(_: Any, view: Any, row: Any) -> Any:
    """Prefetch a row of a view, or the start of a row of an array. It may be out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flag, bytes_ = ir.IntType(32), ir.IntType(8).as_pointer()
        value_type = ir.FunctionType(ir.VoidType(), [bytes_, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, value_type, "llvm.prefetch.p0")
        if isinstance(view, SimdRowView):
            start = builder.bitcast(_get_row_address(context, builder, view, *args), bytes_)
            size = view.vector_type.width * view.vector_type.dtype.bitwidth // 8
        else:
            array = context.make_array(view)(context, builder, args[0])
            offset = builder.mul(args[1], builder.extract_value(array.strides, 0))
            start, size = builder.gep(builder.bitcast(array.data, bytes_), [offset]), 1
        for line in range(0, size, 64):
            builder.call(function, [builder.gep(start, [flag(line)]), flag(0), flag(2), flag(1)])
        return context.get_dummy_value()

    return types.none(view, types.intp), generate_code


@intrinsic
def create_zero(_: Any, view: Any) -> Any:
    """Return a zero vector with the type of a row of `view`."""
    result = view.vector_type
    return result(view), lambda context, *_: context.get_value_type(result)(None)


@intrinsic
def sum_lanes(_: Any, vector_type: Any) -> Any:
    """Return the sum of the lanes of a vector whose width is a power of two."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, width, lane = args[0], vector_type.width, ir.IntType(32)
        while width > 1:
            width //= 2
            masks = (ir.VectorType(lane, width)(list(range(i, i + width))) for i in (0, width))
            halves = (builder.shuffle_vector(vector, vector, mask) for mask in masks)
            vector = builder.fadd(*halves, flags=("contract", "reassoc"))
        return builder.extract_element(vector, lane(0)) if vector_type.width > 1 else vector

    return vector_type.dtype(vector_type), generate_code


def _load_indices(
    context: Any, builder: Any, value_type: Any, index: Any, row: Any, width: int
) -> Any:
    data = context.make_array(value_type)(context, builder, index).data
    first = builder.gep(data, [builder.mul(row, row.type(width))])
    loaded = (builder.load(builder.gep(first, [row.type(lane)])) for lane in range(width))
    return [builder.zext(each, row.type) for each in loaded]


@intrinsic
def gather_lanes(_: Any, values: Any, index: Any, row: Any, width: Any) -> Any:
    """Load `values` at the `row`-th group of `len(width)` indices, with scalar loads.

    Gather instructions are no faster on Intel's processors, and slower on AMD's.
    """
    vector_type = SimdVector(values.dtype, len(width))

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(values)(context, builder, args[0]).data
        result = context.get_value_type(vector_type)(None)
        offsets = _load_indices(context, builder, index, args[1], args[2], vector_type.width)
        for lane, offset in enumerate(offsets):
            value = builder.load(builder.gep(data, [offset]))
            result = builder.insert_element(result, value, ir.IntType(32)(lane))
        return result

    return vector_type(values, index, types.intp, width), generate_code


@intrinsic
def scatter_lanes(_: Any, values: Any, index: Any, row: Any, origin: Any, vector_type: Any) -> Any:
    """Store a vector as `gather_lanes` loads it. `values[0]` has the index `origin`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(values)(context, builder, args[0]).data
        offsets = _load_indices(context, builder, index, args[1], args[2], vector_type.width)
        for lane, offset in enumerate(offsets):
            value = builder.extract_element(args[4], ir.IntType(32)(lane))
            builder.store(value, builder.gep(data, [builder.sub(offset, args[3])]))
        return context.get_dummy_value()

    return types.none(values, index, types.intp, types.intp, vector_type), generate_code


def add_in_any_order(left: Any, right: Any) -> Any:
    """Add with reassociation, which lets LLVM vectorise a long sum."""
    return left + right


def _promote_operands(left: Any, right: Any) -> SimdVector | None:
    """Return the type of the vector with the higher precision, to which scalars are cast too."""
    vectors = [each for each in (left, right) if isinstance(each, SimdVector)]
    return max(vectors, key=lambda vector: vector.dtype.bitwidth, default=None)


def _generate_operation(
    instruction: str, flags: tuple[str, ...], context: Any, builder: Any, signature: Any, args: Any
) -> Any:
    pairs = zip(args, signature.args, strict=True)
    values = [_cast_to_vector(context, builder, *pair, signature.return_type) for pair in pairs]
    return getattr(builder, instruction)(*values, flags=flags)


def _define_operators(instruction: str, flags: tuple[str, ...], *functions: Any) -> None:
    generate = partial(_generate_operation, instruction, flags)
    for function in functions:
        type_callable(function)(lambda _: _promote_operands)
        lower_builtin(function, SimdVector, types.Any)(generate)
        lower_builtin(function, types.Number, SimdVector)(generate)


_define_operators("fadd", ("contract",), operator.add, operator.iadd)
_define_operators("fsub", ("contract",), operator.sub, operator.isub)
_define_operators("fmul", ("contract",), operator.mul)
_define_operators("fadd", ("reassoc", "nsz"), add_in_any_order)
type_callable(add_in_any_order)(
    lambda _: lambda left, right: left if left == right == types.float64 else None
)


@lower_builtin(add_in_any_order, types.float64, types.float64)
def _add_scalars(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.fadd(*args, flags=("reassoc", "nsz"))


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, term: Any) -> Any:
    """Return `left` * `right` + `term` for float64 scalars, in one instruction if there is one."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        product = builder.fmul(*args[:2], flags=("contract",))
        return builder.fadd(product, args[2], flags=("contract",))

    return types.float64(*[types.float64] * 3), generate_code

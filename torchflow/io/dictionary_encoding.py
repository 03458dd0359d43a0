"""Dictionary encoding of a table: by Arrow, or several times faster by Numba if it is large."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchflow.dispatch import Target, select_target
from torchflow.graph.tensors import CPU
from torchflow.io.lines import get_string_buffers
from torchflow.jit.thread_pool import map_in_threads

ROWS_PER_ELEMENT = 16  # for `select_target`: JIT compilation gains less here than in a solve


def map_chunks(function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Map a `function` that releases the GIL, with no threads for the columns of a small table."""
    arguments = list(arguments)
    return map_in_threads(function, arguments, 1 if len(arguments) < 3 else None)


def pair_chunks(
    columns: Sequence[pa.ChunkedArray], out: np.ndarray
) -> list[tuple[Any, np.ndarray]]:
    """Pair each non-empty chunk of `columns` with its slice of the (columns, rows) `out`."""
    pairs = []
    for column, row in zip(columns, out, strict=True):
        parts = np.split(row, np.cumsum([len(chunk) for chunk in column.chunks])[:-1])
        pairs += [pair for pair in zip(column.chunks, parts, strict=True) if len(pair[0])]
    return pairs


def encode_columns(columns: Sequence[pa.ChunkedArray]) -> tuple[np.ndarray, pa.Array]:
    """Return the (columns, rows) codes of integers or strings, and the dictionary they index.

    The dictionary is in order of first occurrence, row by row. No field may be null.
    """
    is_text = not pa.types.is_integer(columns[0].type)
    dtype = pa.large_string() if is_text else pa.int64()
    target = select_target(CPU, len(columns[0]) // ROWS_PER_ELEMENT)
    if target is Target.CPU_COMPILED and (encoded := _encode_compiled(columns, dtype)):
        return encoded
    fields = pa.chunked_array([c.cast(dtype) for column in columns for c in column.chunks], dtype)
    row_major_order = np.arange(len(fields)).reshape(len(columns), -1).T.ravel()
    result = fields.combine_chunks().take(row_major_order).dictionary_encode()
    codes = result.indices.to_numpy().reshape(-1, len(columns)).T
    return np.ascontiguousarray(codes, np.int64), result.dictionary


def remap_codes(codes: np.ndarray, mapping: np.ndarray) -> np.ndarray:
    """Replace `codes` by `mapping[codes]` in place."""
    parts = np.array_split(codes.ravel(), 1 + codes.size // 2**16)
    map_chunks(lambda part: mapping.take(part, out=part, mode="clip"), zip(parts))
    return codes


def _encode_compiled(
    columns: Sequence[pa.ChunkedArray], dtype: Any
) -> tuple[np.ndarray, pa.Array] | None:
    """Like `encode_columns`, but return None after a hash collision between two strings."""
    from torchflow.io._numba import interning

    codes = np.empty((len(columns), len(columns[0])), np.int64)
    chunks = pair_chunks(columns, codes)
    if dtype == pa.int64():
        map_chunks(lambda chunk, part: np.copyto(part, chunk.to_numpy()), chunks)
        return codes, pa.array(interning.intern_keys(codes)[0])

    def hash_chunk(chunk: pa.Array, part: np.ndarray) -> bool:
        return interning.hash_strings(*view_words(chunk), part)

    def view_words(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        return interning.view_as_words(*get_string_buffers(strings))

    def verify_chunk(chunk: pa.Array, part: np.ndarray) -> bool:
        return interning.verify_string_codes(*view_words(chunk), part, *dictionary_words)

    is_exact = all(map_chunks(hash_chunk, chunks))
    row, column = np.divmod(interning.intern_keys(codes)[1], len(columns))
    groups = [np.flatnonzero(column == i) for i in range(len(columns))]
    values = [_take_rows(each, row[i], dtype) for each, i in zip(columns, groups, strict=True)]
    dictionary = pa.concat_arrays(values).take(pc.inverse_permutation(np.concatenate(groups)))
    dictionary_words = view_words(dictionary)
    return (codes, dictionary) if is_exact or all(map_chunks(verify_chunk, chunks)) else None


def _take_rows(fields: pa.ChunkedArray, rows: np.ndarray, dtype: Any) -> pa.Array:
    """Return the fields in ascending `rows`. Arrow's `take` would concatenate all chunks first."""
    starts = np.cumsum([0, *map(len, fields.chunks)])
    chunk_rows = np.split(rows, rows.searchsorted(starts[1:-1]))
    parts = zip(fields.chunks, chunk_rows, starts, strict=False)
    return pa.concat_arrays([chunk.take(row - start).cast(dtype) for chunk, row, start in parts])

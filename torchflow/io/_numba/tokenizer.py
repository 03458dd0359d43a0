"""Splits plain rows into Arrow columns, eight bytes at a time. It gives up on any irregularity."""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from llvmlite import ir
from numba.extending import intrinsic

from torchflow.jit.compilation import compile_inline, compile_serial
from torchflow.jit.thread_pool import map_in_threads

BLOCK_BYTES = 2**21
WORD_BYTES = 8
MAX_DIGITS = 18  # which int64 always holds
MIN_PLAIN_BYTE = ord("&")  # above whitespace, the quote and the comment markers
EVERY_BYTE, HIGH_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
POWERS_OF_TEN = 10 ** np.arange(WORD_BYTES + 1, dtype=np.uint64)
NEWLINE, RETURN, ZERO = b"\n\r0"


def split_rows(
    data: Any, start: int, stop: int, delimiter: str, types: list[pa.DataType], forbidden: str
) -> list[pa.ChunkedArray] | None:
    """Return the columns of `data[start:stop]`, whose last line has no line ending.

    Returns None if a field is empty, has one of the `forbidden` characters, or does not have its
    column's type. An integer must have no sign and no leading zero.
    """
    bounds = [start]
    while (newline := data.find(b"\n", bounds[-1] + BLOCK_BYTES, stop)) >= 0:
        bounds.append(newline + 1)
    blocks = list(pairwise([*bounds, stop]))
    capacity = max(end - first for first, end in blocks) + 1
    if capacity > 2 * BLOCK_BYTES:
        return None
    is_integer = np.array([pa.types.is_integer(each) for each in types])
    is_terminator = np.isin(np.arange(256), list(f"{delimiter}{forbidden}\r\n".encode()))

    def create_workspace() -> tuple[Any, ...]:
        text = np.empty((1 + len(types), capacity + WORD_BYTES), np.uint8)
        words = np.ndarray((len(text), capacity), "<u8", text, strides=(text.shape[1], 1))
        return text, words, np.empty((len(types), capacity // (2 * len(types)) + 2), np.int64)

    def split_block(workspace: tuple[Any, ...], first: int, end: int) -> list[pa.Array]:
        text, words, values = workspace
        text[0, : end - first] = np.frombuffer(data, np.uint8, end - first, first)
        text[0, end - first] = NEWLINE
        syntax = ord(delimiter), is_terminator, is_integer
        row_count = _split_fields(text[0], end - first, *syntax, words, values)
        if row_count < 0:
            raise pa.ArrowInvalid
        return [
            _copy_column(dtype, row[: row_count + 1], strings)
            for dtype, row, strings in zip(types, values, text[1:], strict=True)
        ]

    try:
        chunks = map_in_threads(split_block, blocks, create_workspace=create_workspace)
    except (pa.ArrowInvalid, UnicodeDecodeError):
        return None
    return list(map(pa.chunked_array, zip(*chunks, strict=True)))


def _copy_column(dtype: pa.DataType, values: Any, strings: Any) -> pa.Array:
    """Copy a column of `_split_fields` to Arrow's memory pool."""
    if pa.types.is_integer(dtype):
        column = pa.array(values[1:])
    else:
        buffers = [None, pa.py_buffer(values.astype(np.int32)), pa.py_buffer(strings)]
        column = pa.Array.from_buffers(pa.string(), len(values) - 1, buffers)
    return pa.concat_arrays([column]) if column.type == dtype else column.cast(dtype)


@compile_serial
def _split_fields(
    text: Any,
    size: int,
    delimiter: int,
    is_terminator: Any,
    is_integer: Any,
    words: Any,
    values: Any,
) -> int:
    """Return the row count, or -1. Row i sets values[column, i + 1] to an integer or an offset.

    words[0, j] is the word at byte j of `text`, and words[1 + column] receives the strings.
    """
    position, row, last_column = 0, 0, len(values) - 1
    values[:, 0] = 0
    while position < size:
        row += 1
        for column in range(len(values)):
            end = _find_special_byte(words, position, delimiter)
            while not is_terminator[text[np.uint64(end)]]:
                end = _find_special_byte(words, end + 1, delimiter)
            length = end - position
            if is_integer[column]:
                value = _parse_digits(words, position, length)
                if value < 0 or (length > 1 and text[np.uint64(position)] == ZERO):
                    return -1
            else:
                offset = values[column, np.uint64(row - 1)]
                for i in range(0, length, WORD_BYTES):
                    words[1 + column, np.uint64(offset + i)] = words[0, np.uint64(position + i)]
                value = offset + length
            values[column, np.uint64(row)] = value
            end += column == last_column and text[np.uint64(end)] == RETURN
            expected = NEWLINE if column == last_column else delimiter
            if not length or text[np.uint64(end)] != expected:
                return -1
            position = end + 1
    return row


@compile_inline
def _find_special_byte(words: Any, position: int, delimiter: int) -> int:
    """Return the index of the next delimiter or byte below `MIN_PLAIN_BYTE`."""
    while True:
        word = words[0, np.uint64(position)]
        difference = word ^ np.uint64(delimiter) * EVERY_BYTE
        flags = _flag_small_bytes(word, MIN_PLAIN_BYTE) | _flag_small_bytes(difference, 1)
        if flags:
            return position + (np.int64(_count_trailing_zeros(flags)) >> 3)
        position += WORD_BYTES


@compile_inline
def _flag_small_bytes(word: Any, limit: int) -> Any:
    """Return a word whose lowest set bit is in the first byte below `limit`, or else 0."""
    return (word - np.uint64(limit) * EVERY_BYTE) & ~word & HIGH_BITS


@compile_inline
def _parse_digits(words: Any, position: int, length: int) -> int:
    """Return the value of `length` decimal digits, or -1."""
    total, invalid_bits = np.uint64(0), np.uint64(length > MAX_DIGITS)
    for offset in range(0, length, WORD_BYTES):
        count = np.uint64(min(length - offset, WORD_BYTES))
        digits = words[0, np.uint64(position + offset)] ^ np.uint64(ZERO) * EVERY_BYTE
        digits <<= np.uint64(64) - np.uint64(8) * count
        invalid_bits |= (digits | digits + np.uint64(0x80 - 10) * EVERY_BYTE) & HIGH_BITS
        digits = digits * np.uint64(10 << 8 | 1) >> np.uint64(8) & np.uint64(0x00FF00FF00FF00FF)
        digits = digits * np.uint64(100 << 16 | 1) >> np.uint64(16) & np.uint64(0x0000FFFF0000FFFF)
        total = total * POWERS_OF_TEN[count] + (
            digits * np.uint64(10**4 << 32 | 1) >> np.uint64(32)
        )
    return -1 if invalid_bits else np.int64(total)


@intrinsic
def _count_trailing_zeros(_: Any, word: Any) -> Any:
    return word(word), lambda _, builder, __, args: builder.cttz(args[0], ir.IntType(1)(1))

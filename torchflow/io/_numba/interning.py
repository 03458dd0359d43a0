"""Dictionary encoding of millions of values, by a hash table with prefetched slots."""

from typing import Any

import numpy as np
import torch

from torchflow.jit.compilation import compile_inline, compile_serial
from torchflow.jit.memory import allocate_array
from torchflow.jit.openmp import ParallelKernel, get_thread_count
from torchflow.jit.simd import prefetch
from torchflow.kernels._numba.launch import bind_kernel, bounds_to_ranges

BLOCK_ROWS = 2**16  # rows that a thread looks up at a time
PREFETCH_DISTANCE = 16
SLOTS_PER_LINE = 4
MAX_INLINE_BYTES = 7  # a string up to this size is its own key, with its size in byte 8
GOLDEN_RATIO, MIX_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


def intern_keys(keys: Any) -> tuple[Any, Any]:
    """Replace the int64 `keys` (k, m) by codes from 0, in row-major order of first occurrence.

    Returns the distinct keys, and the flat index (row * k + column) of each first occurrence. Each
    thread looks up one block, and then one thread inserts the missing keys.
    """
    (k, m), table, entries = keys.shape, _create_table(SLOTS_PER_LINE), np.empty((0, 2), np.int64)
    misses = np.empty((get_thread_count(m, m), 1 + k * min(BLOCK_ROWS, m)), np.int64)
    entry_count = 0
    for start in range(0, m, BLOCK_ROWS * len(misses)):
        ranges = bounds_to_ranges([*range(start, m, BLOCK_ROWS), m][: len(misses) + 1])
        bind_kernel(_look_up_keys, ranges, table, keys, per_thread=[misses])()
        indices = np.concatenate([out[1 : 1 + out[0]] for out in misses[: len(ranges)]])
        if entry_count + len(indices) > len(entries):
            size = 2 ** (2 * (entry_count + len(indices))).bit_length()
            old_entries = entries[:entry_count]
            table, entries = _create_table(size), np.empty((size // 2, 2), np.int64)
            _insert_keys(table, entries, 0, old_entries[:, 0].copy()[None], np.arange(entry_count))
            entries[:entry_count] = old_entries
        entry_count = _insert_keys(table, entries, entry_count, keys, indices)
    return entries[:entry_count, 0].copy(), entries[:entry_count, 1].copy()


def _create_table(size: int) -> Any:
    """Return `size` free slots (key, code), aligned to cache lines."""
    return allocate_array((size, 2), torch.int64).fill_(-1).numpy()


@ParallelKernel
def _look_up_keys(table: Any, keys: Any, misses: Any, start: int, stop: int) -> None:
    """Write the number of missing keys to `misses[0]`, followed by their flat indices."""
    miss_count, last = 0, np.int64(stop) - 1
    for row in range(np.int64(start), last + 1):
        for column in range(len(keys)):
            next_row = min(row + PREFETCH_DISTANCE, last)
            prefetch(table, _get_initial_slot(table, keys[column, next_row]))
            code = _find_code(table, keys[column, row])
            if code >= 0:
                keys[column, row] = code
            else:
                miss_count += 1
                misses[miss_count] = row * len(keys) + column
    misses[0] = miss_count


@compile_serial
def _insert_keys(table: Any, entries: Any, entry_count: int, keys: Any, indices: Any) -> int:
    for i, flat_index in enumerate(indices):
        row, column = divmod(indices[min(i + PREFETCH_DISTANCE, len(indices) - 1)], len(keys))
        prefetch(table, _get_initial_slot(table, keys[column, row]))
        row, column = divmod(flat_index, len(keys))
        key = keys[column, row]
        slot = _find_slot(table, key)
        if table[slot, 1] < 0:
            table[slot, 0], table[slot, 1] = key, entry_count
            entries[entry_count, 0], entries[entry_count, 1] = key, flat_index
            entry_count += 1
        keys[column, row] = table[slot, 1]
    return entry_count


@compile_inline
def _find_code(table: Any, key: int) -> int:
    """Return the code of `key`, or -1. The first cache line is searched without a branch."""
    first, code = _get_initial_slot(table, key), -1
    for offset in range(SLOTS_PER_LINE):
        slot = first + np.uint64(offset)
        code = max(code, table[slot, 1] | -np.int64(table[slot, 0] != key))
    return code if code >= 0 else table[_find_slot(table, key), 1]


@compile_inline
def _find_slot(table: Any, key: int) -> Any:
    """Return the slot that contains `key`, or else a free slot, whose code is -1."""
    slot = _get_initial_slot(table, key)
    while table[slot, 0] != key and table[slot, 1] >= 0:
        slot = (slot + np.uint64(1)) & np.uint64(len(table) - 1)
    return slot


@compile_inline
def _get_initial_slot(table: Any, key: int) -> Any:
    return _mix_hash(key) & np.uint64(len(table) - SLOTS_PER_LINE)


@compile_inline
def _mix_hash(key: Any) -> Any:
    x = np.uint64(key) * GOLDEN_RATIO
    x = (x ^ x >> np.uint64(32)) * MIX_MULTIPLIER
    return x ^ x >> np.uint64(32)


def view_as_words(offsets: Any, text: Any) -> tuple[Any, Any]:
    """Return int64 string offsets from 0, and the 8-byte word that begins at each byte."""
    padded = np.append(text[offsets[0] : offsets[-1]], np.zeros(8, np.uint8))
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    return np.subtract(offsets, offsets[0], dtype=np.int64), words


@compile_serial
def hash_strings(offsets: Any, words: Any, out: Any) -> bool:
    """Write each string's key to `out`. Return whether the keys are free of collisions."""
    max_size = 0
    for i in range(len(out)):
        start, size = offsets[i], offsets[i + 1] - offsets[i]
        max_size = max(max_size, size)
        key = np.uint64(size) << np.uint64(56)
        prefix_size = (size - 1) // 8 * 8 if size > MAX_INLINE_BYTES else 0
        for offset in range(start, start + prefix_size, 8):
            key = _mix_hash(key ^ words[offset])
        out[i] = key ^ _mask_low_bytes(words[start + prefix_size], size - prefix_size)
    return max_size <= MAX_INLINE_BYTES


@compile_serial
def verify_string_codes(
    offsets: Any, words: Any, codes: Any, dictionary_offsets: Any, dictionary_words: Any
) -> bool:
    """Return whether each string equals the dictionary entry for its code."""
    difference, last = np.uint64(0), len(codes) - 1
    for i, code in enumerate(codes):
        prefetch(dictionary_offsets, codes[min(i + 2 * PREFETCH_DISTANCE, last)])
        prefetch(dictionary_words, dictionary_offsets[codes[min(i + PREFETCH_DISTANCE, last)]])
        start, name, size = offsets[i], dictionary_offsets[code], offsets[i + 1] - offsets[i]
        if size != dictionary_offsets[code + 1] - name:
            return False
        for offset in range(0, size, 8):
            difference |= _mask_low_bytes(
                words[start + offset] ^ dictionary_words[name + offset], size - offset
            )
    return difference == 0


@compile_inline
def _mask_low_bytes(word: Any, count: int) -> Any:
    return word if count >= 8 else word & ((np.uint64(1) << np.uint64(8 * count)) - np.uint64(1))

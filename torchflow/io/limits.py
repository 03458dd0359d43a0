"""Size limits of input files, checked before the memory is allocated."""

import os

from torchflow.errors import InputError

MAX_COUNT = 2**30 - 1  # of nodes, and of rows: the kernels' indices have 32 bits
DECOMPRESSION_ALLOWANCE = 2**25  # bytes that any file may decompress to
MAX_COMPRESSION_RATIO = 200  # graph files reach about 50
MAX_ARCHIVE_ISOLATED_NODES = 2**26  # an archive may declare these, plus one node for each byte
MAX_LINE_BYTES = 100_000  # of a table row
MEMORY_FACTOR = 4  # reading needs at least this multiple of the content size


def check_content_size(size: int, compressed_size: int | None = None) -> None:
    """Raise if `size` bytes exceed the memory limit, or the limit for their `compressed_size`."""
    excess = size - DECOMPRESSION_ALLOWANCE
    if compressed_size is not None and excess > MAX_COMPRESSION_RATIO * compressed_size:
        raise InputError(
            f"the file decompresses to over {MAX_COMPRESSION_RATIO} times its size; "
            "if it is valid, decompress it first"
        )
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if size * MEMORY_FACTOR > memory:
            raise InputError(
                f"the data exceed 1/{MEMORY_FACTOR} of {memory / 1e9:.0f} GB of memory"
            )


def check_archive_nodes(num_nodes: int, num_bytes: int) -> None:
    """Raise if the arrays of an archive, `num_bytes` in all, are too small for its `num_nodes`."""
    if num_nodes > MAX_ARCHIVE_ISOLATED_NODES + num_bytes:
        raise InputError(
            f"the archive declares {num_nodes} nodes, far more than its {num_bytes} bytes of data "
            f"describe; the limit is {MAX_ARCHIVE_ISOLATED_NODES}, plus one for each byte"
        )


def check_counts(num_nodes: int, num_rows: int) -> None:
    if max(num_nodes, num_rows) > MAX_COUNT:
        raise InputError(f"got {num_nodes} nodes and {num_rows} rows; each limit is {MAX_COUNT}")

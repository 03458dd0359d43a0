"""The subgraphs that node labels induce."""

import numpy as np

from torchflow.cuts._numba.primitives import Array, CsrArrays
from torchflow.jit.compilation import compile_serial


@compile_serial
def extract_internal_entries(
    matrix: CsrArrays, label: Array, nodes: Array, new_index: Array, out: CsrArrays
) -> int:
    """Write the entries of the rows `nodes` that join equal labels, and return their number.

    `out` has room for one entry more than `matrix`.
    """
    indptr, indices, values = matrix
    count = out.indptr[0] = np.uint32(0)
    for row, node in enumerate(nodes):
        for entry in range(indptr[node], indptr[node + 1]):
            out.indices[count], out.values[count] = new_index[indices[entry]], values[entry]
            count = np.uint32(count + (label[indices[entry]] == label[node]))
        out.indptr[row + 1] = count
    return count

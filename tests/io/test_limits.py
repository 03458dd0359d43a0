"""Corrupt and oversized files raise `InputError`, and never give another error or a wrong graph."""

import gzip
import io
import pickle
import random
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import scipy.sparse as sp

from torchflow import Graph, InputError, read, write
from torchflow.graph import FlowProblem
from torchflow.io import files, limits

PATH = Graph.from_edges([0, 1, 2], [1, 2, 3], [1, 2, 3])


def write_archive(tmp_path, **changes):
    """Write a flow problem, with some archive members replaced by arrays or by raw bytes."""
    write(FlowProblem(PATH, 0, 3, PATH.weight), path := tmp_path / "g.npz")
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, value in changes.items():
            np.save(stream := io.BytesIO(), value)
            members[f"{name}.npy"] = value if isinstance(value, bytes) else stream.getvalue()
        for name, content in members.items():
            new.writestr(name, content)
    return path


@pytest.mark.parametrize("suffix", ["csv", "graph", "mtx", "gr", "gset", "npz", "txt.gz", "txt.xz"])
def test_corrupt_bytes_raise_only_input_error(tmp_path, suffix):
    write(PATH, path := tmp_path / f"g.{suffix}")
    original, rng, error_count = path.read_bytes(), random.Random(0), 60
    for _ in range(60):
        offset, patch = (
            rng.randrange(len(original)),
            rng.choice([b"", b"\n", b"-", b"9" * 20, b"\xff", b'"']),
        )
        path.write_bytes(
            original[:offset] + patch + original[offset + rng.choice([0, 1, len(patch), 999]) :]
        )
        with suppress(InputError):
            g = read(path)
            assert len(g.labels) == g.num_nodes and not g.weight.isnan().any()
            error_count -= 1
    assert error_count


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sink": b"not an array"}, "sink"),
        ({"weight": b"\x93NUMPY\x01\x00\x02\x00{("}, "corrupt"),
        ({"sink": [4]}, "sink is not among"),
        ({"batch": [0, 0, 1, 1], "num_graphs": 2}, "does not partition"),
        ({"labels": np.frombuffer(b"[1, 2, 3, 1]", np.uint8)}, "same label"),
        (
            {"num_nodes": 2**30, "labels": np.frombuffer(b'{"first":0,"count":1073741824}', "u1")},
            "the limit is",
        ),
    ],
)
def test_invalid_archives(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read(write_archive(tmp_path, **changes))


def test_read_never_unpickles(tmp_path, write_file):
    class CreatesFileOnLoad:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    for path in (
        write_archive(tmp_path, weight=np.array([CreatesFileOnLoad()])),
        write_file(pickle.dumps(CreatesFileOnLoad()), "p.npz"),
    ):
        with pytest.raises(InputError):
            read(path)
    assert not (tmp_path / "unpickled").exists()


def test_decompression_limit(tmp_path, write_file, monkeypatch):
    monkeypatch.setattr(limits, "DECOMPRESSION_ALLOWANCE", 1000)
    monkeypatch.setattr(files, "BLOCK_BYTES", 1000)
    truncated = gzip.compress(b"1 2\n" * 10**6)[:-8]  # the limit comes before the truncation
    for path in (write_file(truncated, "g.gz"), write_archive(tmp_path, grid=np.zeros(10**6))):
        with pytest.raises(InputError, match="200 times its size"):
            read(path)


def test_line_length_limit(write_file):
    with pytest.raises(InputError, match=r"line 1: .* at most 100000 bytes"):
        read(write_file("a b " + "{'" * 2**17))


def test_memory_limit(write_file, monkeypatch):
    monkeypatch.setattr(limits, "MEMORY_FACTOR", 2**60)
    with pytest.raises(InputError, match="GB of memory"):
        read(write_file("1 2\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n#DIV/0!,3\n", "line 2: a node is missing"),
        ("1,2\n3,NA\n", "line 2: the node 'NA' is missing"),
        ("a;b;3\nb;c;1.400\n", "line 2: the point in '1.400' is ambiguous"),
    ],
)
def test_read_rejects_spreadsheet_artifacts(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read(write_file(text))
    assert read(write_file("NA;EU;1.400\nEU;AS;2.500\n")).weight.tolist() == [1.4, 2.5]


def test_implausible_node_count_is_rejected(tmp_path, write_file):
    n = 10**9
    sp.save_npz(tmp_path / "coo.npz", sp.coo_array(([1], ([0], [1])), shape=(n, n)))
    labels = np.frombuffer(b'{"first": 0, "count": %d}' % n, np.uint8)
    texts = [
        f"p edge {n} 1\ne 1 2\n",
        f"p tw {n} 1\n1 2\n",
        f"{n} 1\n1 2 5\n",
        f"<NUMBER OF NODES> {n}\n<NUMBER OF LINKS> 1\n1 2 5\n",
    ]
    paths = [write_file(text, f"{i}.txt") for i, text in enumerate(texts)]
    for path in (tmp_path / "coo.npz", write_archive(tmp_path, num_nodes=n, labels=labels), *paths):
        with pytest.raises(InputError, match=f"declares {n} nodes, far more"):
            read(path)
    with pytest.raises(InputError, match="far more"):
        write(Graph.from_edges([0], [1], num_nodes=n), tmp_path / "large.npz")

import gzip
import shutil
import tarfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

import torchflow as tf
from tests.calls import SAMPLES
from torchflow import datasets


@pytest.fixture
def server_root(tmp_path, monkeypatch):
    """Yield a directory, and the loopback URL that serves it."""
    directory = tmp_path / "site"
    directory.mkdir()
    monkeypatch.delenv("TORCHFLOW_DATA", raising=False)
    monkeypatch.setenv("TORCHFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield directory, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_download_is_verified_and_cached(server_root):
    directory, url = server_root
    (directory / "mesh.graph.gz").write_bytes(gzip.compress((SAMPLES / "mesh.graph").read_bytes()))
    digest = datasets.compute_checksum(tf.read(SAMPLES / "mesh.graph"))
    mesh = datasets.Dataset("mesh", url + "mesh.graph.gz", "samples", "torchflow", digest)
    assert datasets.load(mesh).num_edges == 583
    shutil.rmtree(directory)
    assert datasets.load(mesh).num_edges == 583
    with pytest.raises(tf.InputError, match="is not the graph mesh"):
        datasets.load(replace(mesh, checksum="0"))


def test_matrix_is_extracted_from_archive(server_root):
    directory, url = server_root
    with tarfile.open(directory / "grid.tar.gz", "w:gz") as archive:
        archive.add(SAMPLES / "lesmis.csv", "grid/grid_coord.mtx")
        archive.add(SAMPLES / "grid.mtx", "grid/grid.mtx")
    assert datasets.load(datasets.Dataset("grid", url + "grid.tar.gz", "", "")).num_edges == 112


def test_failed_download_names_offline_option(server_root):
    with pytest.raises(tf.InputError, match=r"404.*put gone.graph in a directory"):
        datasets.load(datasets.Dataset("gone", server_root[1] + "gone.graph.bz2", "", ""))


def test_unknown_name_lists_suggestions():
    with pytest.raises(tf.InputError, match="nearest names are email-Enron"):
        datasets.load("email-enron")


def test_checksum_ignores_edge_order():
    def hash_edges(u, v, weight):
        return datasets.compute_checksum(tf.Graph.from_edges(u, v, weight))

    assert hash_edges([0, 1], [1, 2], [1, 2]) == hash_edges([2, 1], [1, 0], [2.0, 1.0])
    assert hash_edges([0, 1], [1, 2], [1, 2]) != hash_edges([0, 1], [1, 2], [2, 1])


def test_local_copies_match_checksums(data, monkeypatch):
    monkeypatch.delattr("pooch.create")  # nothing may be downloaded
    for name, edges in {"G1": 19176, "rome99": 4831, "1138_bus": 1458, "uk": 6837}.items():
        assert datasets.CATALOGUE[name].checksum and datasets.load(name).num_edges == edges

"""Public graphs by name, downloaded once to the user's cache directory."""

import hashlib
import os
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import pooch
import torch

from torchflow.errors import InputError
from torchflow.graph import Graph
from torchflow.graph.tensors import Device
from torchflow.io import read

__all__ = ["CATALOGUE", "Dataset", "fetch", "load"]


@dataclass(frozen=True)
class Dataset:
    """The download location and the attribution of a graph.

    Attributes:
        name: its key in `CATALOGUE`.
        url: the address of its file.
        collection: the name of the collection that publishes it.
        credit: its authors.
        checksum: of the graph and not of its file, so that it is valid for every copy. Optional.
        symmetrize: the option of `read` for a file whose opposite arcs differ. Optional.
    """

    name: str
    url: str
    collection: str
    credit: str
    checksum: str | None = None
    symmetrize: Any = None

    @property
    def file_name(self) -> str:
        """The name of the decompressed file."""
        name = self.url.rpartition("/")[2].replace(".tar.gz", ".mtx")
        return name.removesuffix(".gz").removesuffix(".bz2")


def fetch(dataset: str | Dataset) -> Path:
    """Return the path of a graph's file, downloading it unless it is under `TORCHFLOW_DATA`.

    Downloads go to `TORCHFLOW_CACHE`, or to the user's cache directory.

    Args:
        dataset: a name in `CATALOGUE`, or a `Dataset`.

    Raises:
        InputError: the name is unknown, or the download fails.
    """
    dataset = _get_dataset(dataset)
    name = dataset.file_name
    if directory := os.environ.get("TORCHFLOW_DATA"):
        names = {stem + suffix for stem in (name, name + ".txt") for suffix in ("", ".gz", ".bz2")}
        if paths := sorted(
            path for path in Path(directory).rglob(name + "*") if path.name in names
        ):
            return paths[0]
    download = dataset.url.rpartition("/")[2]
    cache = pooch.create(
        os.environ.get("TORCHFLOW_CACHE") or pooch.os_cache("torchflow"),
        base_url=dataset.url.removesuffix(download),
        registry={download: None},
    )
    try:
        if download.endswith(".tar.gz"):
            return Path(cache.fetch(download, pooch.Untar([f"{dataset.name}/{name}"]))[0])
        return Path(cache.fetch(download))
    except OSError as error:
        raise InputError(
            f"cannot fetch {dataset.url} ({error}); put {name} in a directory, and set "
            "TORCHFLOW_DATA to that directory"
        ) from error


def load(dataset: str | Dataset, *, device: Device = None) -> Graph:
    """Fetch and read a graph, and verify its checksum if it has one.

    Args:
        dataset: a name in `CATALOGUE`, or a `Dataset`.
        device: of the returned `Graph`. The default is the CPU.

    Raises:
        InputError: as in `fetch`, or the checksum differs.
    """
    dataset = _get_dataset(dataset)
    path = fetch(dataset)
    graph = read(path, symmetrize=dataset.symmetrize, device=device)
    if dataset.checksum and dataset.checksum != compute_checksum(graph):
        raise InputError(f"{path} is not the graph {dataset.name}; delete it to fetch it again")
    return graph


def compute_checksum(graph: Graph) -> str:
    """Return a digest of the nodes, edges and weights, independent of edge order and direction."""
    low, high = graph.edges.cpu().aminmax(dim=0)
    pairs, order = (low * graph.num_nodes + high).sort()
    weights = graph.weight.cpu()[order].float().view(torch.int32)
    digest = hashlib.sha256(str(graph.num_nodes).encode())
    digest.update(torch.cat((pairs, weights)).numpy().astype("<i8").tobytes())
    return digest.hexdigest()[:16]


def _get_dataset(dataset: str | Dataset) -> Dataset:
    if isinstance(dataset, Dataset):
        return dataset
    if not isinstance(dataset, str) or dataset not in CATALOGUE:
        similar_names = ", ".join(get_close_matches(str(dataset), CATALOGUE, cutoff=0))
        raise InputError(
            f"the catalogue has no graph {dataset!r}; the nearest names are {similar_names}"
        )
    return CATALOGUE[dataset]


def _create_dataset(name: str, collection: str, path: str, credit: str, digest: str) -> Dataset:
    symmetrize = "mean" if path.endswith(".gr") else None
    return Dataset(
        name, _BASE_URLS[collection] + path, collection, credit, digest or None, symmetrize
    )


_BASE_URLS = {
    "SuiteSparse": "https://sparse.tamu.edu/MM/",
    "SNAP": "https://snap.stanford.edu/data/",
    "DIMACS 9": "https://www.diag.uniroma1.it/challenge9/data/",
    "DIMACS 10": "https://sites.cc.gatech.edu/dimacs10/archive/data/",
    "Walshaw": "https://sites.cc.gatech.edu/dimacs10/archive/data/walshaw/",
    "Gset": "https://web.stanford.edu/~yyye/yyye/Gset/",
}
_TABLE = Path(__file__).with_name("datasets.tsv").read_text(encoding="utf-8").splitlines()[1:]
CATALOGUE = {row[0]: _create_dataset(*row) for row in (line.split("\t") for line in _TABLE)}

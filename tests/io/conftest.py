import pytest


@pytest.fixture
def write_file(tmp_path):
    """Write text or bytes to a temporary file, and return its path."""

    def save(content, name="graph.txt"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture(scope="session")
def list_edges():
    """List a graph's edges as (label, label, weight)."""
    return lambda g: [
        (*g.get_endpoint_labels(row), weight) for row, weight in enumerate(g.weight.tolist())
    ]

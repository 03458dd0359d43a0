import pytest


@pytest.fixture(params=["dense", "iterative"])
def pencil(request, monkeypatch):
    """Run the test with each `Pencil` class, whatever the size of its input."""
    if request.param == "iterative":
        monkeypatch.setattr("torchflow.sparsifiers.preprocessing.MAX_DENSE_NODES", 3)
        monkeypatch.setattr("torchflow.sparsifiers.preprocessing.MAX_ILL_CONDITIONED_NODES", 3)
    return request.param

"""Runs a fixed list of launches as one CUDA graph."""

import threading

import torch

from torchflow.kernels.sparse_types import BoundKernel

_capture_lock = threading.Lock()  # torch allows one capture at a time


class CudaGraphRunner:
    """Launches `kernel` directly `eager_calls` times, then captures it once and replays it."""

    def __init__(self, kernel: BoundKernel, device: torch.device, eager_calls: int) -> None:
        self._kernel, self._device, self._eager_calls = kernel, device, eager_calls
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        self._eager_calls -= 1
        with torch.cuda.device(self._device):
            if self._graph is None and self._eager_calls < 0 and not _has_concurrent_threads():
                self._graph = self._capture_graph()
            if self._graph is None:
                self._kernel()
            else:
                self._graph.replay()  # on the caller's stream

    def _capture_graph(self) -> "torch.cuda.CUDAGraph":
        # `torch.cuda.graph` would also synchronise the device and empty the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        # torch hands out streams from a pool, and programs seldom take high-priority ones.
        stream = torch.cuda.Stream(self._device, priority=-1)
        with _capture_lock, torch.cuda.stream(stream):
            # torch 2.11 allocates generator state here, which a later capture updates in place.
            with torch.inference_mode(False):
                # "relaxed" lets the garbage collector destroy another graph meanwhile.
                graph.capture_begin(capture_error_mode="relaxed")
            try:
                self._kernel()
            finally:
                graph.capture_end()
        return graph


def _has_concurrent_threads() -> bool:
    """Return whether the program runs several threads of its own, apart from daemons and our pool.

    During a capture, another thread's `torch.cuda.synchronize` fails, and on torch 2.11 so do its
    random numbers.
    """
    threads = threading.enumerate()
    return sum(not (each.daemon or each.name.startswith("torchflow")) for each in threads) > 1

"""Large buffers and their reuse."""

import weakref

import torch

from torchflow.jit import memory

SHAPE = (memory.HUGE_PAGE_BYTES + 3,)


def test_huge_page_alignment():
    buffer = memory.allocate_array(SHAPE, torch.float64)
    assert buffer.shape == SHAPE
    assert buffer.data_ptr() % memory.HUGE_PAGE_BYTES == 0


def test_buffer_reused_after_last_view():
    with memory.reuse_buffers(memory.BufferPool(list)):
        view = memory.allocate_array(SHAPE, torch.float32).fill_(7)[:5].numpy()
        other = memory.allocate_array(SHAPE, torch.float32).zero_()
        assert (view == 7).all()
        address = view.ctypes.data
        del view
        assert memory.allocate_array(SHAPE, torch.int32).data_ptr() == address != other.data_ptr()


def test_live_buffer_does_not_retain_pool():
    with memory.reuse_buffers(memory.BufferPool(list)):
        buffer, pool_reference = (
            memory.allocate_array(SHAPE, torch.float32).fill_(1),
            weakref.ref(memory._buffer_pool.get()),
        )
    assert pool_reference() is None
    assert buffer.all()

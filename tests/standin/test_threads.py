"""The stand-in works on every thread, and leaves nothing behind when a thread ends."""

import threading
import weakref

import pytest
import torch

pytestmark = pytest.mark.standin


def test_a_thread_releases_its_torch_modes_before_it_ends():
    """Otherwise C++ releases them after `join` has returned, which aborts a process that is exiting by then."""
    on_device = []
    released_in_time = []
    local = threading.local()  # Python clears it when the thread ends, before the C++ destructors run.

    def work():
        local.running = True
        on_device.append(torch.ones(1, device="cuda").is_cuda)
        for mode in (torch._C._get_function_stack_at(0), torch._C._get_dispatch_stack_at(0)):
            weakref.finalize(mode, lambda: released_in_time.append(hasattr(local, "running")))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert on_device == [True]
    assert released_in_time == [True, True]

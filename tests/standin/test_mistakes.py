"""The stand-in device refuses what a GPU would refuse or get wrong.

Each test makes one mistake that could go unnoticed on a CPU, beside a correct version that passes.
"""

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch.multiprocessing import reductions

from standin.storages import process
from standin.streams import DeviceError
from tango_fast.config.schema import RunConfig
from tango_fast.model.attention import varlen_kernel
from tango_fast.runtime.distributed import single_process_world

pytestmark = pytest.mark.standin

MIXED_DEVICES = "expected all tensors on cuda"


@pytest.fixture
def ones():
    """Yield a tensor on the device, and leave no unfinished work for the next test."""
    yield torch.ones(4, device="cuda")
    torch.cuda.synchronize()


def test_the_trainer_makes_the_choices_that_it_would_make_on_a_gpu():
    with single_process_world(RunConfig(threads=1)) as world:
        assert str(world.compute) == "device cuda, bfloat16 compute, triton kernels, varlen attention, liger layers"


def test_a_host_operand_is_refused(ones):
    assert (ones * torch.ones(4, device="cuda")).is_cuda
    with pytest.raises(DeviceError, match=MIXED_DEVICES):
        ones * torch.ones(4)


def test_accumulating_into_a_host_scalar_is_refused(ones):
    assert torch.zeros((), device="cuda").add_(ones.sum()).item() == 4
    with pytest.raises(DeviceError, match=MIXED_DEVICES):
        torch.zeros(()).add_(ones.sum())


def test_a_host_index_is_refused(ones):
    index = torch.tensor([0, 2])
    assert ones.index_select(0, index.cuda()).tolist() == [1, 1]
    with pytest.raises(DeviceError, match=MIXED_DEVICES):
        ones.index_select(0, index)


def test_a_host_tensor_in_a_backward_pass_is_refused(ones):
    class AddsZerosToGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, zeros_device):
            ctx.zeros_device = zeros_device
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad + torch.zeros(4, device=ctx.zeros_device), None

    ones.requires_grad_()
    AddsZerosToGradient.apply(ones, "cuda").sum().backward()
    assert ones.grad.is_cuda
    loss = AddsZerosToGradient.apply(ones, "cpu").sum()
    with pytest.raises(DeviceError, match=MIXED_DEVICES):
        loss.backward()


def test_converting_a_device_tensor_to_numpy_is_refused(ones):
    assert ones.cpu().numpy().sum() == 4
    with pytest.raises(DeviceError, match="to numpy"):
        ones.numpy()


def test_the_host_must_wait_before_it_reads_an_asynchronous_copy(ones):
    pinned = torch.empty(4, pin_memory=True)
    pinned.copy_(ones, non_blocking=True)
    with pytest.raises(DeviceError, match="the host has not waited"):
        pinned.sum()
    torch.cuda.synchronize()
    assert pinned.sum() == 4


def test_a_stream_must_wait_before_it_reads_what_another_stream_wrote(ones):
    copy_stream = torch.cuda.Stream()
    copy_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(copy_stream):
        ones.copy_(torch.zeros(4, pin_memory=True), non_blocking=True)
    with pytest.raises(DeviceError, match="its stream has not waited"):
        ones.sum()
    torch.cuda.current_stream().wait_stream(copy_stream)
    assert ones.sum().item() == 0


def test_reading_freed_storage_is_refused(ones):
    ones.untyped_storage().resize_(0)
    with pytest.raises(DeviceError, match="has been freed"):
        ones.sum()
    ones.untyped_storage().resize_(ones.nbytes)
    assert ones.fill_(2).sum().item() == 8


def test_a_host_pointer_given_to_triton_is_refused(ones):
    @triton.jit
    def clear(pointer):
        tl.store(pointer + tl.arange(0, 4), 0.0)

    clear[(1,)](ones)
    assert ones.tolist() == [0, 0, 0, 0]
    with pytest.raises(DeviceError, match="Triton kernel clear was given a pointer to host memory"):
        clear[(1,)](torch.ones(4))


def test_a_host_tensor_given_to_nccl_is_refused(ones):
    with single_process_world(RunConfig(threads=1)):
        dist.all_reduce(ones)
        with pytest.raises(DeviceError, match="gives NCCL a host tensor"):
            dist.all_reduce(ones.cpu())


def test_varlen_attention_refuses_int64_sequence_starts():
    heads = torch.ones(4, 1, 8, dtype=torch.bfloat16, device="cuda")

    def attend(starts_dtype):
        starts = torch.tensor([0, 4], dtype=starts_dtype, device="cuda")
        return varlen_kernel("varlen")(heads, heads, heads, starts, starts, 4, 4, scale=1.0, window_size=(-1, 0))

    assert torch.equal(attend(torch.int32), heads)
    with pytest.raises(DeviceError, match="int32 starts"):
        attend(torch.int64)


def test_addmm_refuses_an_out_dtype_that_differs_from_its_output():
    factor = torch.ones(2, 2, dtype=torch.bfloat16, device="cuda")
    total = torch.zeros(2, 2, device="cuda")
    torch.addmm(total, factor, factor, out_dtype=torch.float32, out=total)
    assert total.tolist() == [[2, 2], [2, 2]]
    with pytest.raises(DeviceError, match="addmm cannot"):
        torch.addmm(total, factor, factor, out_dtype=torch.bfloat16, out=total)


def test_an_expandable_segment_has_no_ipc_handle(monkeypatch):
    monkeypatch.setattr(process, "allocator", process.allocator)  # This restores the settings after the test.
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    rebuild, arguments = reductions.reduce_tensor(torch.ones(4, device="cuda"))
    assert rebuild(*arguments).tolist() == [1, 1, 1, 1]
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    with pytest.raises(DeviceError, match="IPC handle"):
        reductions.reduce_tensor(torch.ones(4, device="cuda"))

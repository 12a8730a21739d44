"""vLLM's GPU model runner on a CPU, under Triton's interpreter.

Where vLLM believes that it has Triton, its CPU worker uses a subclass of the GPU runner that adds only a warm-up.
So input preparation, the sampler, the rejection sampler and the drafter are the kernels that a GPU would run.
"""

import pickle
from contextlib import contextmanager

import pytest


@contextmanager
def gpu_runner():
    """Make the engines that start inside this block use the GPU runner."""
    from tango_fast.engines import client

    start = client.Worker

    def start_interpreted(target, *arguments, env, **options):
        # vLLM keeps Triton without a driver if no device is visible, since that is how Ray starts its workers.
        env = env | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        return start(_serve, pickle.dumps((target, arguments)), env=env, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "Worker", start_interpreted)
        yield


def _serve(connection, pickled):
    _patch_the_interpreter()
    from vllm.platforms import current_platform

    assert not current_platform.uses_standalone_cpu_model_runner(), "vLLM has turned Triton off"
    target, arguments = pickle.loads(pickled)
    target(connection, *arguments)


def _patch_the_interpreter():
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    operate = InterpreterBuilder.binary_op

    def with_boolean_comparisons(*arguments):
        """Give comparisons a boolean type.

        The interpreter gives them their operands' type, so a mask that includes a scalar comparison would be integers.
        """
        result = operate(*arguments)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    InterpreterBuilder.binary_op = with_boolean_comparisons
    # The interpreter does not implement libdevice.
    libdevice.log1p = lambda x: tl.log(1 + x.to(tl.float64)).to(x.dtype)

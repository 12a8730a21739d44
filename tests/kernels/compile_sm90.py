"""Compiles every kernel for the H100 and prints its resource usage as JSON lines.

It needs no GPU, and must run without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tango_kernels import _logprobs, _policy_loss, _step_advantages, _token_returns, _tuning

SCALARS = {"inv_temperature", "bound", "clip", "kl_coef", "entropy_coef", "cap", "clip_high", "dual_clip"}
POINTERS = {
    **dict.fromkeys(["tokens", "token_starts", "step_starts", "step_ends"], "*i64"),
    **dict.fromkeys(["base", "centre", "scale"], "*fp64"),
    "judgements": "*fp64",
}


def compile_kernel(kernel, logits="*bf16", **constants):
    """Compile a kernel for sm_90, and return its use of registers, stack and shared memory and its access widths."""
    warps = constants.pop("num_warps")
    types = POINTERS | dict.fromkeys(SCALARS, "fp32") | {"logits": logits} | dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
    source = ASTSource(kernel, signature, constants, aligned)
    binary = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": warps})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage, sass = (
            subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)
            for flag in ("-res-usage", "-sass")
        )
    ir = binary.asm["ttir"]
    return {
        "kernel": kernel.__name__,
        "backward": constants.get("BACKWARD", True),
        "threads": 32 * warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "spills": len(re.findall(r"\b(?:STL|LDL)\b", sass)),
        "shared": binary.metadata.shared,
        "wide_loads": len(re.findall(r"LDG\.E\.128", sass)),
        "wide_stores": len(re.findall(r"STG\.E\.128", sass)),
        "scalar_offsets": sorted(set(re.findall(r"tt\.addptr [^:]*: !tt\.ptr<(?:bf16|f32)>, (i\d+)", ir))),
    }


def iter_variants():
    """Yield each kernel with the constants of each specialisation to compile."""
    capped = _tuning.row_launch(262144)
    qwen = _tuning.row_launch(152064) | {"bound": None}
    for launch in (qwen, _tuning.row_launch(151936) | {"logits": "*fp32", "bound": None}, capped):
        yield _logprobs.logprobs_forward_kernel, launch
        yield _logprobs.logprobs_backward_kernel, launch
        yield _policy_loss.policy_loss_kernel, launch | {"KL_KIND": "low_var_kl", "BACKWARD": True, "CISPO": False}
    yield _logprobs.logprobs_forward_kernel, qwen | {"logits": "*fp16"}
    yield (
        _policy_loss.policy_loss_kernel,
        qwen | {"logits": "*fp16", "KL_KIND": "kl", "BACKWARD": False, "CISPO": False},
    )
    for block, warps in _tuning.LAUNCHES:
        swept = qwen | {"BLOCK": block, "num_warps": warps}
        yield _logprobs.logprobs_forward_kernel, swept
        yield _logprobs.logprobs_backward_kernel, swept
        yield _policy_loss.policy_loss_kernel, swept | {"KL_KIND": "low_var_kl", "BACKWARD": True, "CISPO": False}
    minimal = {"old_logprobs": None, "sampler_logprobs": None, "BACKWARD": True, "CISPO": False}
    for kind in ("mse", "kl", "abs"):
        yield _policy_loss.policy_loss_kernel, qwen | minimal | {"KL_KIND": kind}
    yield _policy_loss.policy_loss_kernel, qwen | minimal | {"KL_KIND": "kl", "ref_logprobs": None, "CISPO": True}
    yield _token_returns.token_returns_kernel, _token_returns.LAUNCH
    for repeats in (1, 3):
        yield _step_advantages.step_advantages_kernel, _step_advantages.LAUNCH | {"R": repeats}


if __name__ == "__main__":
    for kernel, constants in iter_variants():
        print(json.dumps(compile_kernel(kernel, **constants)))

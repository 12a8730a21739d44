"""Compiles every kernel for the H100 and prints its resource usage as JSON lines.

It needs no GPU, and must run without TRITON_INTERPRET.
"""

import json
import os
import re
import subprocess
import tempfile
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tango_kernels import _gradient, _logits, _statistics, _step_advantages, _token_returns, _tuning

INTEGERS = {"width", "parts", "total", "total_tokens", "total_steps"}
POINTERS = {
    **dict.fromkeys(["tokens", "kept", "token_starts", "step_starts", "step_ends"], "*i64"),
    **dict.fromkeys(["base", "centre", "judgements"], "*fp64"),
}
PLAIN = {"scale": None, "bound": None, "bias": None}
# These are the three ways in which the gradient kernel is launched.
GRADIENT_MODES = {
    "in place": {"kept": None, "weights": None, "squares": None},
    "norms": {"kept": None, "weights": None, "out": None},
    "gather": {"squares": None},
}


def compile_kernel(name, kernel, dtype="*bf16", **constants):
    """Compile a kernel for sm_90, and return its use of registers, stack and shared memory and its access widths."""
    warps = constants.pop("num_warps")
    types = POINTERS | dict.fromkeys(INTEGERS, "i32")
    if "V" in constants or "COUNT" in constants:
        types |= dict.fromkeys(["logits", "out", "negated_centre", "hidden", "weight"], dtype)
    else:
        types["scale"] = "*fp64"
    types |= dict.fromkeys(constants, "constexpr")
    signature = {argument: types.get(argument, "*fp32") for argument in kernel.arg_names}
    is_aligned = [kind[0] == "*" or argument == "width" for argument, kind in signature.items()]
    aligned = {(i,): [["tt.divisibility", 16]] for i, flag in enumerate(is_aligned) if flag}
    source = ASTSource(kernel, signature, constants, aligned)
    binary = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": warps})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage, sass = (
            subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)
            for flag in ("-res-usage", "-sass")
        )
    return {
        "name": name,
        "constants": constants | {"dtype": dtype},
        "threads": 32 * warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "spills": len(re.findall(r"\b(?:STL|LDL)\b", sass)),
        "shared": binary.metadata.shared,
        "wide_loads": len(re.findall(r"LDG\.E\.128", sass)),
        "wide_stores": len(re.findall(r"STG\.E\.128", sass)),
        "narrow_accesses": len(re.findall(r"(?:LDG|STG)\.E\.U16", sass)),
        "has_64_bit_offsets": bool(re.search(r"arith\.muli [^:]*: (tensor<\S*x)?i64", binary.asm["ttir"])),
    }


def iter_tile_variants(vocabulary, width=4096, **constants):
    """Yield every kernel that reads logits, for one head."""
    sizes = _tuning.tile_launch(vocabulary, width)[1]
    yield "statistics", _statistics.partial_sums_kernel, constants | sizes | {"V": vocabulary}
    for mode, absent in GRADIENT_MODES.items():
        count = -(-vocabulary // 8) if mode == "gather" else vocabulary
        sizes = _tuning.tile_launch(count, width)[1]
        yield mode, _gradient.gradient_kernel, constants | absent | sizes | {"COUNT": count}


def iter_variants():
    """Yield a name, a kernel and the constants of each specialisation to compile."""
    yield from iter_tile_variants(152064, **PLAIN)
    yield from iter_tile_variants(151665, bound=None, bias=None)  # This has an odd vocabulary and a temperature.
    yield from iter_tile_variants(50257)  # This also has a soft cap and a bias.
    yield from iter_tile_variants(151936, dtype="*fp32", negated_centre=None, **PLAIN)
    yield from iter_tile_variants(152064, width=48, **PLAIN)
    yield next(iter_tile_variants(152064, dtype="*fp16", **PLAIN))
    for block, warps in _tuning.LAUNCHES[1:]:
        with patch.dict(os.environ, {_tuning.VARIABLE: f"4096,{block},{warps}"}):
            yield from list(iter_tile_variants(152064, **PLAIN))
    yield "merge", _statistics.merge_sums_kernel, _statistics.MERGE_LAUNCH
    for width in (576, 3584):
        yield "centre", _logits.centre_kernel, _logits.CENTRE_LAUNCH | {"V": 151665, "H": width}
    yield "returns", _token_returns.token_returns_kernel, _token_returns.LAUNCH
    for repeats in (1, 3):
        yield "advantages", _step_advantages.step_advantages_kernel, _step_advantages.LAUNCH | {"R": repeats}


if __name__ == "__main__":
    for name, kernel, constants in iter_variants():
        print(json.dumps(compile_kernel(name, kernel, **constants)))

#!/usr/bin/env python3
"""Make a virtual environment in which the vLLM project's own release runs on an x86-64 CPU.

    build_vllm_cpu.py DIR     builds DIR (minutes); a second call returns at once
    . DIR/env.sh              activates it, with loopback-only, no-telemetry settings

The vLLM wheel carries no CPU kernels, and its stock CPU build needs oneDNN's sources and
triton-cpu. This compiles the dense-decoder subset of the sdist's CPU kernels instead and selects
the Triton-free runner that vLLM uses on other processors. It is a test rig: the front end,
scheduler, model code, prefix cache and weight loading are the real ones; the GPU runner, CUDA
graphs and the sleep allocator are not exercised. It supports only head sizes 32, 64 and 128.
The build needs g++ and Debian's libnuma-dev.
"""

import re
import shutil
import subprocess
import sys
import tarfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

VLLM = "0.35.0"
TORCH = "2.13.0"
# Each inner list names the source files that are compiled together.
UNITS = [
    ["cpu_attn"],
    ["dense_bindings"],
    ["utils", "cpu_isa", "block_table", "input_batch", "spec_decode_utils"],
    ["topk_topp_sampler", "sampling_kernels"],
    ["activation", "layernorm", "pos_encoding"],
]
# The bindings of these operators are removed, since the units above do not define them.
EXCLUDED_OPS = re.compile("moe|dnn|int8|fp8_quant|mla_|gated_delta|gdn_|sigmoid_gating|conv1d|selective_state|mamba")
FLAGS = ["-std=c++20", "-O1", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-w", "-DVLLM_CPU_EXTENSION"]
FLAGS += ["-DVLLM_STANDALONE_CPU_MRV2", "-DTORCH_EXTENSION_NAME=_C", "-DPy_LIMITED_API=3"]
ENV_SCRIPT = """\
. "{root}/bin/activate"
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
export VLLM_HOST_IP=127.0.0.1 MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind TORCHDYNAMO_DISABLE=1
unset PYTHONDONTWRITEBYTECODE
"""


def run(*command: object, cwd: Path | None = None) -> str:
    """Run a command, and return its standard output."""
    words = [str(word) for word in command]
    return subprocess.run(words, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def substitute(path: Path, pattern: str, replacement: str) -> None:
    """Replace every match of a pattern in a file, or exit if there is none."""
    text, count = re.subn(pattern, replacement, path.read_text())
    if not count:
        sys.exit(f"{path}: nothing matches {pattern!r}; this script fits vLLM {VLLM} only")
    path.unlink()  # The file may be a hard link into the installer's cache.
    path.write_text(text)


def install_packages(root: Path) -> Path:
    """Install torch, vLLM and its dependencies, and return the folder of vLLM's unpacked sdist."""
    tools = root / "bin"
    work = root / "build"
    run(tools / "pip", "install", "-q", f"torch=={TORCH}", "uv", "unearth")
    work.mkdir()
    run(tools / "unearth", "--no-binary", f"vllm=={VLLM}", "--download", work)
    with tarfile.open(work / f"vllm-{VLLM}.tar.gz") as archive:
        archive.extractall(work, filter="data")
    source = work / f"vllm-{VLLM}"
    install = (tools / "uv", "pip", "install", "-q", "--python", tools / "python")
    run(*install, "-r", source / "requirements/common.txt", "numba==0.65.0")
    run(*install, "--no-deps", f"vllm=={VLLM}")
    return source


def compile_kernels(python: Path, source: Path) -> Path:
    """Build the kernel library into the installed package, and return that package's folder."""
    print_paths = "import sysconfig as s; print(s.get_path('platlib')); print(s.get_path('include'))"
    site, headers = map(Path, run(python, "-c", print_paths).splitlines())
    cpu = source / "csrc/cpu"
    torch = site / "torch"

    dispatch = cpu / "generate_cpu_attn_dispatch.py"
    substitute(dispatch, r"HEAD_DIMS_32 = \[.*?\]", "HEAD_DIMS_32 = [32, 64, 128]")
    substitute(dispatch, r"HEAD_DIMS_16 = \[.*?\]", "HEAD_DIMS_16 = []")
    run(python, dispatch, cwd=cpu)

    bindings = (cpu / "torch_bindings.cpp").read_text()
    bindings = bindings.replace("#if !defined(__x86_64__) && !defined(_M_X64)", "#if 1")
    registration = re.compile(r'ops\.(?:def|impl)\(\s*"(\w+).*?\);', re.S)
    bindings = registration.sub(lambda match: "" if EXCLUDED_OPS.search(match[1]) else match[0], bindings)
    (cpu / "dense_bindings.cpp").write_text(bindings)
    folders = (cpu.parent, cpu, torch / "include", torch / "include/torch/csrc/api/include", headers)

    def compile_unit(names: list[str]) -> Path:
        unit = source / f"unit_{names[0]}.cpp"
        unit.write_text("".join(f'#include "{name}.cpp"\n' for name in names))
        run("g++", *FLAGS, *(f"-I{f}" for f in folders), "-c", unit, "-o", unit.with_suffix(".o"))
        return unit.with_suffix(".o")

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_unit, UNITS))
    libraries = (f"-L{torch / 'lib'}", "-lc10", "-ltorch", "-ltorch_cpu", "-lnuma")
    run("g++", "-shared", "-s", "-fopenmp", *objects, "-o", site / "vllm/_C_AVX2.abi3.so", *libraries)
    return site / "vllm"


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    root = Path(sys.argv[1]).resolve()
    settings = root / "env.sh"
    if settings.exists():
        return
    if root.exists() and any(root.iterdir()):
        sys.exit(f"{root} is not empty and holds no finished build: remove it or name another folder")
    if not Path("/usr/include/numa.h").exists():
        sys.exit("numa.h is missing: apt-get update && apt-get install -y libnuma-dev")
    venv.create(root, with_pip=True, symlinks=True)
    platform = compile_kernels(root / "bin/python", install_packages(root)) / "platforms/cpu.py"
    substitute(platform, r"== CpuArchEnum\.X86 and not HAS_TRITON:", "== CpuArchEnum.X86 and False:")
    substitute(platform, r"(return not HAS_TRITON) and cls\.get_cpu_architecture\(\) != CpuArchEnum\.X86", r"\1")
    shutil.rmtree(root / "build")
    settings.write_text(ENV_SCRIPT.format(root=root))


if __name__ == "__main__":
    main()

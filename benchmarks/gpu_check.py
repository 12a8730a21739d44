"""Runs doctor, the device tests and the benchmarks, and writes one results file. It needs no network or model files.

Each part is stopped just short of 10 minutes. Parts may be run one at a time; the file keeps the others' results.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

LIMIT_SECONDS = 580  # One part, with this script's start-up, must fit a job of 10 minutes.
_TESTS = [
    "tests/test_golden.py",
    *(f"tests/kernels/test_{name}.py" for name in ("kernels", "accuracy", "fused_loss", "vocab_share")),
    "tests/trainer/test_device.py",
    "tests/engines/test_ipc.py",
]
_MEASURE = ["--gpus=8", "--measure", "--candidates=1", "--json"]
# Each part has the optional package that it needs, if any, and its arguments to Python.
PARTS = {
    "doctor": (None, ["-m", "tango_fast", "doctor", "--json"]),
    "tests": ("pytest", ["-m", "pytest", "-q", "-m", "not long", *_TESTS]),
    "kernels": (None, ["-m", "benchmarks.kernels", "--json"]),
    "update": (None, ["-m", "benchmarks.update", "--json"]),
    "lora": (None, ["-m", "benchmarks.lora", "--json"]),
    "peers": ("trl", ["-m", "benchmarks.peers", "--json"]),
    "overlap": (None, ["-m", "benchmarks.overlap", "--json"]),
    "prime": (None, ["-m", "benchmarks.prime", "--json"]),
    "cycle": (None, ["-m", "benchmarks.cycle", "--json"]),
    "plan": ("vllm", ["-m", "tango_fast", "plan", "paper", *_MEASURE]),
}


def at_toy_size(name: str) -> tuple[str | None, list[str]]:
    """Return the entry of `PARTS` that runs this part at toy size."""
    if name == "plan":  # This uses only the built-in model's dimensions, and either engine will do.
        return None, ["-m", "tango_fast", "plan", "tiny", *_MEASURE]
    package, arguments = PARTS[name]
    if arguments[1].startswith("benchmarks."):
        return package, [*arguments, "--quick"]
    return package, arguments  # Doctor and the tests have only one size.


def run_part(package: str | None, arguments: list[str]) -> dict[str, Any]:
    """Run Python with these arguments, and return its status, its output, and the JSON on its last line."""
    if package and not find_spec(package):
        return {"status": f"skipped: {package} is not installed"}
    began = time.monotonic()
    try:
        process = subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            text=True,
            timeout=LIMIT_SECONDS,
        )
        output = process.stdout
        status = "failed" if process.returncode else "passed"
    except subprocess.TimeoutExpired as error:
        output = (error.stdout or b"").decode()
        status = "timed out"
    lines = output.splitlines()
    results = json.loads(lines.pop()) if lines and lines[-1].startswith("{") else None
    print("\n".join(lines), flush=True)
    command = " ".join(["python", *arguments])
    seconds = time.monotonic() - began
    return {"status": status, "command": command, "seconds": seconds, "figures": results, "output": lines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--quick", action="store_true", help="use toy sizes, only to check that each part runs")
    arguments = parser.parse_args()
    unknown = set(arguments.parts) - PARTS.keys()
    if unknown:
        parser.error(f"unknown part {min(unknown)}: use {', '.join(PARTS)}")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU: CPU paths at CPU sizes"
    results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    names = arguments.parts or list(PARTS)
    for name in names:
        print(f"\n== {name} ({device})", flush=True)
        part = at_toy_size(name) if arguments.quick else PARTS[name]
        results[name] = {"device": device, "quick": arguments.quick} | run_part(*part)
        arguments.out.write_text(json.dumps(results, indent=1) + "\n")
    print("", *(f"{name}: {results[name]['status']}" for name in names), f"Results are in {arguments.out}", sep="\n")
    sys.exit(any(results[name]["status"] in ("failed", "timed out") for name in names))


if __name__ == "__main__":
    main()

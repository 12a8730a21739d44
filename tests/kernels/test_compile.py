"""Checks that every kernel compiles for the H100 without spills, and with 128-bit loads and stores."""

import json
import os
import subprocess
import sys
from pathlib import Path

H100_SHARED_BYTES = 227 * 1024
H100_REGISTERS = 65536
# Each kernel makes this many (reading, writing) passes over the vocabulary.
PASSES = {
    "logprobs_forward_kernel": (1, 0),
    "logprobs_backward_kernel": (1, 1),
    "policy_loss_kernel": (2, 1),
    "step_advantages_kernel": (0, 0),
    "token_returns_kernel": (0, 0),
}


def test_every_kernel_compiles_well_for_sm_90():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output([sys.executable, Path(__file__).with_name("compile_sm90.py")], env=env, text=True)
    reports = [json.loads(line) for line in output.splitlines()]
    assert {report["kernel"] for report in reports} == set(PASSES)
    for report in reports:
        reading, writing = PASSES[report["kernel"]] if report["backward"] else (1, 0)
        assert report["spills"] == report["stack"] == 0, report
        assert report["shared"] <= H100_SHARED_BYTES, report
        assert report["registers"] * report["threads"] <= H100_REGISTERS, report
        assert report["wide_loads"] >= reading and report["wide_stores"] >= writing, report
        assert report["scalar_offsets"] == ([] if report["kernel"] == "token_returns_kernel" else ["i64"]), report

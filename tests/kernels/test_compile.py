"""Checks that every kernel compiles for the H100 without spills, and with 128-bit loads and stores."""

import json
import os
import subprocess
import sys
from pathlib import Path

INTERPRETER_SETTINGS = "TRITON_INTERPRET", "TANGO_KERNELS_TUNING"
H100_SHARED_BYTES = 227 * 1024
H100_REGISTERS = 65536
# These kernels read the logits, and the flag says whether they write as many values too.
WRITES_LOGITS = {"statistics": False, "in place": True, "norms": False, "gather": True}


def test_every_kernel_compiles_well_for_sm_90():
    env = {name: value for name, value in os.environ.items() if name not in INTERPRETER_SETTINGS}
    output = subprocess.check_output([sys.executable, Path(__file__).with_name("compile_sm90.py")], env=env, text=True)
    reports = [json.loads(line) for line in output.splitlines()]
    assert {report["name"] for report in reports} == {*WRITES_LOGITS, "merge", "centre", "returns", "advantages"}
    for report in reports:
        assert report["spills"] == report["stack"] == 0, report
        assert report["shared"] <= H100_SHARED_BYTES, report
        assert report["registers"] * report["threads"] <= H100_REGISTERS, report
        if report["name"] in WRITES_LOGITS:
            sizes = report["constants"]
            accesses = sizes["ROWS"] * sizes["COLUMNS"] // report["threads"] // 8  # A thread makes these in each tile.
            assert report["wide_loads"] >= accesses and not report["narrow_accesses"], report
            assert report["wide_stores"] >= accesses * WRITES_LOGITS[report["name"]], report
            assert report["has_64_bit_offsets"], report

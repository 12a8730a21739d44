"""Each kernel's time, peak memory and share of the measured roofline, beside its rivals."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks import harness, heads
from benchmarks.workload import GPU
from tango_fast.algorithm.advantages import advantage_params, scatter_arguments
from tango_fast.config.schema import RunConfig
from tango_fast.errors import first_line
from tango_fast.runtime.devices import Compute, choose_compute
from tango_kernels import _tuning, step_advantages, token_logprobs, token_returns

FULL_SIZE = 16384, 3584, 152064  # tokens, and Qwen2.5-7B's head
FUSED = "ours: policy_loss"
UNFUSED = "ours: token_logprobs"
Row = dict[str, Any]
Work = Callable[[], Sequence[Tensor]]


class Bench:
    def __init__(self, compute: Compute) -> None:
        self.compute = compute
        self.flop_rate, self.byte_rate = harness.ceilings(compute)
        self.limit = 1e-4 if compute.dtype == torch.float32 else 0.05  # of a rival's relative error
        self.absent: dict[str, str] = {}

    def compare(
        self, entrants: Mapping[str, Work], floor: Callable[[], float], limit: float, rounds: int = 5
    ) -> list[Row]:
        """The first entrant is ours. Any other that cannot run here, or differs, is named with its reason."""
        expected = next(iter(entrants.values()))()
        running = {}
        device = self.compute.device
        for name, work in entrants.items():
            try:
                found = work()
                for theirs, ours in zip(found, expected, strict=True):
                    harness.require_same(name, [theirs], [ours], limit)
                running[name] = work
            except (Exception, SystemExit) as error:
                if name.startswith(("ours", "eager")) and not isinstance(error, torch.OutOfMemoryError):
                    raise
                self.absent.setdefault(name, f"{type(error).__name__}: {first_line(error)[:150]}")
        turns = [harness.race(running, device, 1) for _ in range(rounds)]
        # A shared machine has slow spells, so a ceiling is the best seen at any point of the run.
        self.flop_rate, self.byte_rate = map(max, harness.ceilings(self.compute), (self.flop_rate, self.byte_rate))
        return [
            {
                "name": name,
                **harness.median_and_range("ms", [1e3 * turn[name] for turn in turns]),
                "peak_mib": harness.peak_bytes(work, device) / harness.MIB,
                "share_of_roofline": floor() / median(turn[name] for turn in turns),
            }
            for name, work in running.items()
        ]

    def head(self, size: Sequence[int], rivals: Sequence[str], backward: bool = True, rounds: int = 5) -> list[Row]:
        x = heads.Inputs.random(size[0], size[1], size[2], self.compute)
        built: dict[str, heads.Statistics] = {UNFUSED: token_logprobs}

        def through(name: str) -> Sequence[Tensor]:
            statistics = built[name] = built.get(name) or heads.RIVALS[name]()
            with torch.set_grad_enabled(backward):
                return heads.loss_through(statistics, x) if backward else statistics(x.hidden, x.weight, x.tokens)

        entrants: dict[str, Work] = {FUSED: partial(heads.fused_loss, x)} if backward else {}
        entrants |= {name: partial(through, name) for name in (UNFUSED, *rivals)}
        torch.compiler.reset()  # each size is compiled afresh, not for dynamic shapes
        flops = (3 if backward else 1) * 2 * math.prod(size)
        return self.compare(entrants, lambda: flops / self.flop_rate, self.limit, rounds)

    def without_entropy(self, size: Sequence[int]) -> list[Row]:
        x = heads.Inputs.random(size[0], size[1], size[2], self.compute)
        built: dict[str, heads.Loss] = {FUSED: heads.our_cross_entropy}

        def through(name: str) -> Sequence[Tensor]:
            loss = built[name] = built.get(name) or heads.WITHOUT_ENTROPY[name]()
            return x.gradients(loss(x.hidden, x.weight, x.tokens))

        entrants: dict[str, Work] = {name: partial(through, name) for name in (FUSED, *heads.WITHOUT_ENTROPY)}
        return self.compare(entrants, lambda: 6 * math.prod(size) / self.flop_rate, self.limit)

    def tunings(self, size: Sequence[int], grid: Sequence[_tuning.Tuning]) -> list[Row]:
        """The fastest first."""
        x = heads.Inputs.random(size[0], size[1], size[2], self.compute)

        def tuned(text: str) -> Sequence[Tensor]:
            with patch.dict(os.environ, {_tuning.VARIABLE: text}):
                return heads.fused_loss(x)

        texts = (",".join(map(str, each)) for each in grid)
        entrants: dict[str, Work] = {text: partial(tuned, text) for text in texts}
        rows = self.compare(entrants, lambda: 6 * math.prod(size) / self.flop_rate, self.limit)
        return sorted(rows, key=lambda row: row["ms"])

    def scattering(self, problems: int) -> list[Row]:
        credit = advantage_params(GPU.batch("generator", 0, problems), "grpo")
        arguments: dict[str, Any] = scatter_arguments(list(credit), credit, self.compute.device) | {"alpha": 0.1}
        starts = arguments["token_starts"].tolist()
        step_starts = arguments["step_starts"].tolist()

        def loop() -> list[Tensor]:
            """Vectorised within each sample, and with no host sync."""
            parts = []
            for i, (outcome, centre, scale, _) in enumerate(credit.values()):
                steps = slice(step_starts[i], step_starts[i + 1])
                rewards = torch.zeros(starts[i + 1] - starts[i], device=self.compute.device)
                signs = arguments["judgements"][steps, 0].float()
                rewards[arguments["step_ends"][steps]] = (signs / len(signs) - centre) * scale
                parts.append(0.9 * outcome + 0.1 * rewards.flip(0).cumsum(0).flip(0))
            return [torch.cat(parts)]

        plain_form = partial(step_advantages, **arguments, backend="torch")
        entrants: dict[str, Work] = {"ours: step_advantages": lambda: [step_advantages(**arguments)]}
        if self.compute.kernels == "triton":
            entrants["eager (our torch form)"] = lambda: [plain_form()]
        compiled = torch.compile(plain_form)
        entrants |= {"torch.compile of our torch form": lambda: [compiled()], "per-sample loop": loop}
        return self.compare(entrants, lambda: 4 * starts[-1] / self.byte_rate, 1e-5, rounds=10)

    def returns(self, problems: int) -> list[Row]:
        lengths = [len(response) for group in GPU.batch("generator", 0, problems) for response in group.responses]
        rewards = torch.randn(sum(lengths), device=self.compute.device)
        starts = torch.tensor([0, *lengths], device=self.compute.device).cumsum(0)
        entrants: dict[str, Work] = {
            "ours: token_returns": lambda: [token_returns(starts, rewards)],
            "per-sample loop": lambda: [torch.cat([each.flip(0).cumsum(0).flip(0) for each in rewards.split(lengths)])],
        }
        return self.compare(entrants, lambda: 8 * len(rewards) / self.byte_rate, 1e-5, rounds=10)


def plot(sweeps: Mapping[str, Mapping[int, list[Row]]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6), layout="constrained")
    for column, (axis, sweep) in zip(figure.subplots(2, 2).T, sweeps.items(), strict=True):
        for panel, (key, label) in zip(
            column, {"ms": "time (ms)", "peak_mib": "peak memory (MiB)"}.items(), strict=True
        ):
            for name in dict.fromkeys(row["name"] for rows in sweep.values() for row in rows):
                points = [(size, row[key]) for size, rows in sweep.items() for row in rows if row["name"] == name]
                panel.plot(*zip(*points, strict=True), marker="o", label=name)
            panel.set(xlabel=axis, ylabel=label, xticks=list(sweep), ylim=(0, None))
    figure.axes[0].legend()
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--plot", type=Path, default=Path("runs/benchmarks/kernels.png"))
    arguments = parser.parse_args()
    compute = choose_compute(RunConfig())
    shrink = 128 if arguments.quick else 1 if compute.device.type == "cuda" else 8
    size = tokens, width, vocabulary = [n // shrink for n in FULL_SIZE]
    bench = Bench(compute)
    shape = f"{tokens:,} tokens, hidden {width:,}, vocabulary {vocabulary:,}"
    problems = 2 if arguments.quick else 256

    loss = bench.head(size, list(heads.RIVALS))
    harness.print_table(f"Policy loss, forward and backward: {shape}; the roofline is 3 matmuls", loss)
    plain = bench.without_entropy(size)
    harness.print_table("Without entropy: cross-entropy, forward and backward", plain)
    tunings = []
    if compute.kernels == "triton":
        grid = [_tuning.Tuning(rows, *launch) for rows in (2048, 4096, 8192) for launch in _tuning.LAUNCHES]
        tunings = bench.tunings(size, grid[:2] if arguments.quick else grid)
        harness.print_table("Our policy loss, by the chunk's rows, block and warps", tunings)
        print(f"The best is {_tuning.VARIABLE}={tunings[0]['name']}")
    logprobs = bench.head(size, list(heads.RIVALS), backward=False)
    harness.print_table("Log-probs and entropy, forward only; the roofline is 1 matmul", logprobs)
    scattering = bench.scattering(problems)
    harness.print_table(f"Step advantages of {5 * problems:,} solutions; the roofline is writing them", scattering)
    returns = bench.returns(problems)
    harness.print_table("Returns of their dense token rewards; the roofline is one read and one write", returns)
    rivals = [name for name in heads.RIVALS if name not in bench.absent]
    parts = (4, 2)
    sweeps = {
        "tokens": {tokens // n: bench.head((tokens // n, width, vocabulary), rivals, rounds=3) for n in parts}
        | {tokens: loss},
        "vocabulary": {vocabulary // n: bench.head((tokens, width, vocabulary // n), rivals, rounds=3) for n in parts}
        | {vocabulary: loss},
    }
    if find_spec("matplotlib"):
        ran_on = torch.cuda.get_device_name() if compute.device.type == "cuda" else f"{os.cpu_count()} CPU cores"
        plot(
            sweeps,
            f"Policy loss and gradients, hidden {width}\non {ran_on}: {compute.kernels} kernels, {compute.dtype}",
            arguments.plot,
        )
        print(f"\nThe plot is in {arguments.plot}")
    else:
        bench.absent["the plot"] = "matplotlib is not installed; its points are in the JSON"
    for name, reason in bench.absent.items():
        print(f"Absent: {name} ({reason})")
    print(f"Ceilings: {bench.flop_rate / 1e12:.3g} TFLOP/s, {bench.byte_rate / 1e9:,.0f} GB/s")

    eager = next((row for row in loss if row["name"] == "eager"), None)
    figures = {
        "size": size,
        "loss_over_floor": 1 / loss[0]["share_of_roofline"],
        "loss_memory_over_eager": eager and loss[0]["peak_mib"] / eager["peak_mib"],
        "scattering_ratio": scattering[-1]["ms"] / scattering[0]["ms"],
        "ceiling_tflops": bench.flop_rate / 1e12,
    }
    tables = {"loss": loss, "logprobs": logprobs, "scattering": scattering, "sweeps": sweeps, "absent": bench.absent}
    harness.finish(
        arguments, compute, figures | tables | {"returns": returns, "without_entropy": plain, "tunings": tunings}
    )


if __name__ == "__main__":
    main()

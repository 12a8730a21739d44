"""Measures each kernel's time, peak memory and share of the measured roofline, beside its rivals'."""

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
from tango_fast.algorithm.advantages import advantage_params, step_advantage_arguments
from tango_fast.config.schema import RunConfig
from tango_fast.errors import first_line
from tango_fast.runtime.devices import Compute, choose_compute
from tango_kernels import _tuning, step_advantages, token_logprobs, token_returns

FULL_SIZE = 16384, 3584, 152064  # These are the tokens, and the hidden size and vocabulary of Qwen2.5-7B.
FUSED = "ours: policy_loss"
UNFUSED = "ours: token_logprobs"
LOOP = "per-sample loop"
Size = tuple[int, int, int]
Row = dict[str, Any]
Work = Callable[[], Sequence[Tensor]]


class Bench:
    """Runs the comparisons, and keeps the device's measured ceilings and the rivals that could not be run.

    Each `compare_…` method returns one table row per entrant. A `size` is (tokens, hidden size, vocabulary).
    """

    def __init__(self, compute: Compute) -> None:
        self.compute = compute
        self.flop_rate, self.byte_rate = harness.measure_ceilings(compute)
        self.tolerance = 1e-4 if compute.dtype == torch.float32 else 0.05  # This bounds a rival's relative error.
        self.absent: dict[str, str] = {}  # This holds the reason why each of them was left out.

    def compare(
        self, entrants: Mapping[str, Work], floor: Callable[[], float], tolerance: float, turns: int = 5
    ) -> list[Row]:
        """Check every entrant's output against the first's, which is ours, and measure those that agree.

        A library's entrant that cannot run here, or whose output differs, is recorded in `absent`. For code written
        here that is an error. `floor` returns the seconds that the work would take at the roofline.
        """
        expected = next(iter(entrants.values()))()
        running = {}
        device = self.compute.device
        for name, work in entrants.items():
            try:
                for theirs, ours in zip(work(), expected, strict=True):
                    harness.require_same(name, [theirs], [ours], tolerance)
                running[name] = work
            except (Exception, SystemExit) as error:
                if name.startswith(("ours", "eager", LOOP)) and not isinstance(error, torch.OutOfMemoryError):
                    raise
                self.absent.setdefault(name, f"{type(error).__name__}: {first_line(error)[:150]}")
        times = harness.time_turns(running, device, turns)
        # A shared machine's speed varies, so each ceiling is the best that was seen at any point of the run.
        flop_rate, byte_rate = harness.measure_ceilings(self.compute)
        self.flop_rate = max(self.flop_rate, flop_rate)
        self.byte_rate = max(self.byte_rate, byte_rate)
        return [
            {
                "name": name,
                **harness.summarize("ms", [1e3 * turn[name] for turn in times]),
                "peak_mib": harness.peak_bytes(work, device) / harness.MIB,
                "share_of_roofline": floor() / median(turn[name] for turn in times),
            }
            for name, work in running.items()
        ]

    def compare_heads(self, size: Size, rivals: Sequence[str], backward: bool = True, turns: int = 5) -> list[Row]:
        """Compare the policy loss's forward and backward passes, or without `backward`, log-probs and entropy alone."""
        x = heads.Inputs.random(*size, self.compute)
        loaded: dict[str, heads.Statistics] = {UNFUSED: token_logprobs}

        def run(name: str) -> Sequence[Tensor]:
            head = loaded[name] = loaded.get(name) or heads.RIVALS[name]()
            with torch.set_grad_enabled(backward):
                return heads.unfused_gradients(head, x) if backward else head(x.hidden, x.weight, x.tokens)

        entrants: dict[str, Work] = {FUSED: partial(heads.fused_gradients, x)} if backward else {}
        entrants |= {name: partial(run, name) for name in (UNFUSED, *rivals)}
        torch.compiler.reset()  # Each size is compiled afresh, rather than once with dynamic shapes.
        flops = (3 if backward else 1) * 2 * math.prod(size)
        return self.compare(entrants, lambda: flops / self.flop_rate, self.tolerance, turns)

    def compare_cross_entropy(self, size: Size) -> list[Row]:
        """Compare the forward and backward passes of the plain cross-entropy, for rivals that compute no entropy."""
        x = heads.Inputs.random(*size, self.compute)
        loaded: dict[str, heads.Loss] = {FUSED: heads.our_cross_entropy}

        def run(name: str) -> Sequence[Tensor]:
            loss = loaded[name] = loaded.get(name) or heads.WITHOUT_ENTROPY[name]()
            return x.gradients(loss(x.hidden, x.weight, x.tokens))

        entrants: dict[str, Work] = {name: partial(run, name) for name in (FUSED, *heads.WITHOUT_ENTROPY)}
        return self.compare(entrants, lambda: 6 * math.prod(size) / self.flop_rate, self.tolerance)

    def compare_tunings(self, size: Size, grid: Sequence[_tuning.Tuning]) -> list[Row]:
        """Compare our policy loss under each tuning of the grid, and put the fastest first."""
        x = heads.Inputs.random(*size, self.compute)

        def run_tuned(text: str) -> Sequence[Tensor]:
            with patch.dict(os.environ, {_tuning.VARIABLE: text}):
                return heads.fused_gradients(x)

        texts = (",".join(map(str, tuning)) for tuning in grid)
        entrants: dict[str, Work] = {text: partial(run_tuned, text) for text in texts}
        rows = self.compare(entrants, lambda: 6 * math.prod(size) / self.flop_rate, self.tolerance)
        return sorted(rows, key=lambda row: row["ms"])

    def compare_step_advantages(self, problems: int) -> list[Row]:
        """Compare ways to turn the outcomes and step judgements of a batch into per-token advantages."""
        params = advantage_params(GPU.make_batch("generator", 0, problems), "grpo")
        arguments: dict[str, Any] = step_advantage_arguments(list(params), params, self.compute.device) | {"alpha": 0.1}
        starts = arguments["token_starts"].tolist()
        step_starts = arguments["step_starts"].tolist()

        def run_per_sample() -> list[Tensor]:
            """Compute the advantages one sample at a time, vectorised within each and with no host sync."""
            parts = []
            for i, (outcome, _, scale, _) in enumerate(params.values()):
                steps = slice(step_starts[i], step_starts[i + 1])
                rewards = torch.zeros(starts[i + 1] - starts[i], device=self.compute.device)
                centred = arguments["judgements"][
                    steps, 0
                ].float()  # `step_advantage_arguments` has subtracted the centre.
                rewards[arguments["step_ends"][steps]] = centred / len(centred) * scale
                parts.append(0.9 * outcome + 0.1 * rewards.flip(0).cumsum(0).flip(0))
            return [torch.cat(parts)]

        plain_form = partial(step_advantages, **arguments, backend="torch")
        entrants: dict[str, Work] = {"ours: step_advantages": lambda: [step_advantages(**arguments)]}
        if self.compute.kernels == "triton":
            entrants["eager (our torch form)"] = lambda: [plain_form()]
        compiled = torch.compile(plain_form)
        entrants |= {"torch.compile of our torch form": lambda: [compiled()], LOOP: run_per_sample}
        return self.compare(entrants, lambda: 4 * starts[-1] / self.byte_rate, 1e-5, turns=10)

    def compare_returns(self, problems: int) -> list[Row]:
        """Compare ways to sum each response's token rewards from every token to its end."""
        lengths = [len(response) for group in GPU.make_batch("generator", 0, problems) for response in group.responses]
        rewards = torch.randn(sum(lengths), device=self.compute.device)
        starts = torch.tensor([0, *lengths], device=self.compute.device).cumsum(0)
        entrants: dict[str, Work] = {
            "ours: token_returns": lambda: [token_returns(starts, rewards)],
            LOOP: lambda: [torch.cat([part.flip(0).cumsum(0).flip(0) for part in rewards.split(lengths)])],
        }
        return self.compare(entrants, lambda: 8 * len(rewards) / self.byte_rate, 1e-5, turns=10)


def plot(sweeps: Mapping[str, Mapping[int, list[Row]]], title: str, path: Path) -> None:
    """Save a plot of time and peak memory against each swept dimension."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6), layout="constrained")
    for column, (axis, sweep) in zip(figure.subplots(2, 2).T, sweeps.items(), strict=True):
        for panel, key, label in zip(column, ("ms", "peak_mib"), ("time (ms)", "peak memory (MiB)"), strict=True):
            for name in dict.fromkeys(row["name"] for rows in sweep.values() for row in rows):
                points = [(size, row[key]) for size, rows in sweep.items() for row in rows if row["name"] == name]
                panel.plot(*zip(*points, strict=True), marker="o", label=name)
            panel.set(xlabel=axis, ylabel=label, xticks=list(sweep), ylim=(0, None))
    figure.axes[0].legend()
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--plot", type=Path, default=Path("runs/benchmarks/kernels.png"))
    arguments = parser.parse_args()
    compute = choose_compute(RunConfig())
    on_gpu = compute.device.type == "cuda"
    shrink = 128 if arguments.quick else 1 if on_gpu else 8
    tokens, width, vocabulary = (n // shrink for n in FULL_SIZE)
    size = tokens, width, vocabulary
    bench = Bench(compute)
    shape = f"{tokens:,} tokens, hidden {width:,}, vocabulary {vocabulary:,}"
    problems = 2 if arguments.quick else 256

    loss = bench.compare_heads(size, list(heads.RIVALS))
    harness.print_table(f"Policy loss, forward and backward: {shape}; the roofline is 3 matmuls", loss)
    cross_entropy = bench.compare_cross_entropy(size)
    harness.print_table("Without entropy: cross-entropy, forward and backward", cross_entropy)
    tunings = []
    if compute.kernels == "triton":
        grid = [_tuning.Tuning(rows, *launch) for rows in (2048, 4096, 8192) for launch in _tuning.LAUNCHES]
        tunings = bench.compare_tunings(size, grid[:2] if arguments.quick else grid)
        harness.print_table("Our policy loss, by the chunk's rows, block and warps", tunings)
        print(f"The best is {_tuning.VARIABLE}={tunings[0]['name']}")
    logprobs = bench.compare_heads(size, list(heads.RIVALS), backward=False)
    harness.print_table("Log-probs and entropy, forward only; the roofline is 1 matmul", logprobs)
    scattering = bench.compare_step_advantages(problems)
    harness.print_table(f"Step advantages of {5 * problems:,} solutions; the roofline is writing them", scattering)
    returns = bench.compare_returns(problems)
    harness.print_table("Returns of their dense token rewards; the roofline is one read and one write", returns)
    rivals = [name for name in heads.RIVALS if name not in bench.absent]
    sweeps: dict[str, dict[int, list[Row]]] = {"tokens": {}, "vocabulary": {}}
    for n in (4, 2):
        sweeps["tokens"][tokens // n] = bench.compare_heads((tokens // n, width, vocabulary), rivals, turns=3)
        sweeps["vocabulary"][vocabulary // n] = bench.compare_heads((tokens, width, vocabulary // n), rivals, turns=3)
    sweeps["tokens"][tokens] = sweeps["vocabulary"][vocabulary] = loss
    if find_spec("matplotlib"):
        machine = torch.cuda.get_device_name() if on_gpu else f"{os.cpu_count()} CPU cores"
        title = f"Policy loss and gradients, hidden {width}\non {machine}: {compute.kernels} kernels, {compute.dtype}"
        plot(sweeps, title, arguments.plot)
        print(f"\nThe plot is in {arguments.plot}")
    else:
        bench.absent["the plot"] = "matplotlib is not installed; its points are in the JSON"
    for name, reason in bench.absent.items():
        print(f"Absent: {name} ({reason})")
    print(f"Ceilings: {bench.flop_rate / 1e12:.3g} TFLOP/s, {bench.byte_rate / 1e9:,.0f} GB/s")

    eager = next((row for row in loss if row["name"] == "eager"), None)
    results = {
        "size": size,
        "loss_over_floor": 1 / loss[0]["share_of_roofline"],
        "loss_memory_over_eager": eager and loss[0]["peak_mib"] / eager["peak_mib"],
        "scattering_ratio": scattering[-1]["ms"] / scattering[0]["ms"],
        "ceiling_tflops": bench.flop_rate / 1e12,
    }
    tables = {"loss": loss, "logprobs": logprobs, "scattering": scattering, "sweeps": sweeps, "absent": bench.absent}
    tables |= {"returns": returns, "without_entropy": cross_entropy, "tunings": tunings}
    harness.print_footer(arguments, compute, results | tables)


if __name__ == "__main__":
    main()

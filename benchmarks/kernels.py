"""Measures each kernel's time, peak memory, error and share of the measured roofline, beside its rivals'."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from tango_kernels import _tuning, step_advantages, token_returns

FULL_SIZE = 16384, 3584, 152064  # These are the tokens, and the hidden size and vocabulary of Qwen2.5-7B.
CPU_SIZE = 2048, 3584, 19008
QUICK_SIZE = 64, 64, 8192
TABLES = "loss", "cross_entropy", "padded", "logprobs", "tunings", "advantages", "sweeps"
APPROXIMATE_TOLERANCE = 0.1  # This bounds the relative error of an entrant that is an approximation.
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
        self.tolerance = 1e-4 if compute.dtype == torch.float32 else 0.05  # This bounds an exact one's relative error.
        self.absent: dict[str, str] = {}  # This holds the reason why each of them was left out.

    @contextmanager
    def recording_absence(self, name: str) -> Iterator[None]:
        """Record why a library's entrant cannot run here or gives another result. For our own code that is an error."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if name.startswith(("ours", "eager", LOOP)) and not isinstance(error, torch.OutOfMemoryError):
                raise
            self.absent.setdefault(name, f"{type(error).__name__}: {first_line(error)[:150]}")

    def compare(
        self, entrants: Mapping[str, Work], floor: Callable[[], float], tolerance: float, turns: int = 5
    ) -> list[Row]:
        """Check every entrant's output against the first's, which is ours, and measure those that agree.

        `floor` returns the seconds that the work would take at the roofline.
        """
        expected = next(iter(entrants.values()))()
        running = {}
        device = self.compute.device
        for name, work in entrants.items():
            limit = APPROXIMATE_TOLERANCE if name in heads.APPROXIMATE else tolerance
            with self.recording_absence(name):
                for theirs, ours in zip(work(), expected, strict=True):
                    harness.require_same(name, [theirs], [ours], limit)
                running[name] = work
        times = harness.time_turns(running, device, turns)
        # A shared machine's speed varies, so each ceiling is the best that was seen at any point of the run.
        flop_rate, byte_rate = harness.measure_ceilings(self.compute)
        self.flop_rate = max(self.flop_rate, flop_rate)
        self.byte_rate = max(self.byte_rate, byte_rate)
        return [
            {
                "name": name,
                **harness.summarize("ms", [1e3 * turn[name] for turn in times]),
                "turns": [turn[name] for turn in times],
                "peak_mib": harness.peak_bytes(work, device) / harness.MIB,
                "share_of_roofline": floor() / median(turn[name] for turn in times),
            }
            for name, work in running.items()
        ]

    def time_heads(
        self, entrants: Mapping[str, heads.Entrant], x: heads.Inputs, matmuls: int, turns: int = 5
    ) -> list[Row]:
        """Compare heads on the same inputs. The roofline is `matmuls` matmuls over the tokens that are not padding."""
        torch.compiler.reset()  # Each size is compiled afresh, rather than once with dynamic shapes.
        flops = matmuls * 2 * int((x.tokens != -100).sum()) * x.weight.numel()
        calls = {name: partial(entrant, x) for name, entrant in entrants.items()}
        return self.compare(calls, lambda: flops / self.flop_rate, self.tolerance, turns)

    def compare_heads(self, entrants: Mapping[str, heads.Entrant], x: heads.Inputs, backward: bool = True) -> list[Row]:
        """Time the heads, and add the error of each in bf16 against eager torch in fp32, whatever dtype was timed.

        The error is relative for the two gradients, and the mean and the largest difference for the log-probs.
        """
        rows = self.time_heads(entrants, x, 3 if backward else 1)
        expected = heads.compute_in_fp32(entrants["eager"], x, backward)
        narrow = x.to(torch.bfloat16)
        columns = ("bf16_dx_error", "bf16_dw_error") if backward else ("bf16_mean_error", "bf16_worst_error")
        for row in rows:
            row |= dict.fromkeys(columns)
            with self.recording_absence(f"{row['name']}, in bf16"):
                pairs = zip(entrants[row["name"]](narrow), expected, strict=True)
                gaps = [(found.float() - right).abs_() for found, right in pairs]
                relative = [gap.norm() / right.norm() for gap, right in zip(gaps, expected, strict=True)]
                errors = relative if backward else [gaps[0].mean(), gaps[0].max()]
                row |= dict(zip(columns, map(float, errors), strict=True))
                del pairs, gaps
        return rows

    def compare_tunings(self, x: heads.Inputs, grid: Sequence[_tuning.Tuning]) -> list[Row]:
        """Compare our policy loss under each tuning of the grid, and put the fastest first."""

        def run_tuned(text: str, x: heads.Inputs) -> Sequence[Tensor]:
            with patch.dict(os.environ, {_tuning.VARIABLE: text}):
                return heads.policy_loss_entrants([])[heads.EXACT](x)

        texts = (",".join(map(str, tuning)) for tuning in grid)
        return sorted(
            self.time_heads({text: partial(run_tuned, text) for text in texts}, x, 3), key=lambda row: row["ms"]
        )

    def sweep(self, size: Size, full: list[Row]) -> dict[str, dict[int, list[Row]]]:
        """Time the policy loss with a quarter and a half of the tokens, and of the vocabulary. `full` is for all."""
        tokens, width, vocabulary = size
        rivals = [name for name in heads.RIVALS if name not in self.absent]

        def run(*size: int) -> list[Row]:
            return self.time_heads(heads.policy_loss_entrants(rivals), heads.Inputs.peaked(size, self.compute), 3, 3)

        return {
            "tokens": {tokens // n: run(tokens // n, width, vocabulary) for n in (4, 2)} | {tokens: full},
            "vocabulary": {vocabulary // n: run(tokens, width, vocabulary // n) for n in (4, 2)} | {vocabulary: full},
        }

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


def show(title: str, rows: list[Row]) -> list[Row]:
    """Print a table, without the time of each turn, and return it."""
    harness.print_table(title, [{key: value for key, value in row.items() if key != "turns"} for row in rows])
    return rows


def compare_with_fastest_rival(prefix: str, rows: list[Row]) -> dict[str, Any]:
    """Print and return how many times as fast as the table's fastest rival our exact and sampled losses are."""
    rivals = [row for row in rows if not row["name"].startswith("ours")]
    results: dict[str, Any] = {}
    for row in rows if rivals else ():
        if row["name"] in (heads.EXACT, heads.SAMPLED):
            rival = min(rivals, key=lambda row: row["ms"])
            ratios = [theirs / ours for theirs, ours in zip(rival["turns"], row["turns"], strict=True)]
            spread = f"{median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{row['name']} is {spread} as {rival['name']}")
            results |= harness.summarize(
                f"{prefix}_{'exact' if row['name'] == heads.EXACT else 'sampled'}_ratio", ratios
            )
    return results


def measure_heads(bench: Bench, size: Size, tables: Sequence[str], quick: bool) -> dict[str, Any]:
    """Print the chosen tables about the head, and return their rows and ratios."""
    x = heads.Inputs.peaked(size, bench.compute)
    losses = heads.policy_loss_entrants(list(heads.RIVALS))
    print("The head has {:,} tokens, a hidden size of {:,} and a vocabulary of {:,}.".format(*size))
    comparisons = {
        "loss": ("Policy loss, forward and backward; the roofline is 3 matmuls", losses, x),
        "cross_entropy": ("Cross-entropy without entropy, forward and backward", heads.cross_entropy_entrants(), x),
        "padded": (
            "Policy loss with half of the batch as padding, which is removed for the rivals",
            losses,
            x.padded(),
        ),
    }
    results: dict[str, Any] = {}
    for name, (title, entrants, inputs) in comparisons.items():
        if name in tables:
            results[name] = show(title, bench.compare_heads(entrants, inputs))
            results |= compare_with_fastest_rival(name, results[name])
    if "logprobs" in tables:
        rows = bench.compare_heads(heads.logprob_entrants(), x, backward=False)
        results["logprobs"] = show("Log-probs and entropy, forward only; the roofline is 1 matmul", rows)
    if "tunings" in tables and bench.compute.kernels == "triton":
        grid = [_tuning.Tuning(rows, *launch) for rows in (2048, 4096, 8192) for launch in _tuning.LAUNCHES]
        rows = bench.compare_tunings(x, grid[:2] if quick else grid)
        results["tunings"] = show("Our policy loss, by the chunk's rows, block and warps", rows)
        print(f"The best is {_tuning.VARIABLE}={rows[0]['name']}")
    return results


def measure_advantages(bench: Bench, problems: int) -> dict[str, Any]:
    """Print the tables about the advantage kernels, and return their rows and ratio."""
    scattering = bench.compare_step_advantages(problems)
    show(f"Step advantages of {5 * problems:,} solutions; the roofline is writing them", scattering)
    returns = bench.compare_returns(problems)
    show("Returns of their dense token rewards; the roofline is one read and one write", returns)
    return {
        "scattering": scattering,
        "returns": returns,
        "scattering_ratio": scattering[-1]["ms"] / scattering[0]["ms"],
    }


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES, help="run only these; default: all")
    parser.add_argument("--size", nargs=3, type=int, metavar=("TOKENS", "HIDDEN", "VOCABULARY"))
    parser.add_argument("--plot", type=Path, default=Path("runs/benchmarks/kernels.png"))
    arguments = parser.parse_args()
    compute = choose_compute(RunConfig())
    on_gpu = compute.device.type == "cuda"
    size = arguments.size or (QUICK_SIZE if arguments.quick else FULL_SIZE if on_gpu else CPU_SIZE)
    if min(size) < 4 or size[0] % (4 * heads.SEQUENCES):
        parser.error(f"--size needs a multiple of {4 * heads.SEQUENCES} tokens, and other sizes of at least 4")
    tables = [*arguments.tables, "loss"] if "sweeps" in arguments.tables else arguments.tables
    bench = Bench(compute)
    results: dict[str, Any] = {"size": size} | measure_heads(bench, size, tables, arguments.quick)
    if "advantages" in tables:
        results |= measure_advantages(bench, 2 if arguments.quick else 256)
    if "sweeps" in tables:
        results["sweeps"] = bench.sweep(size, results["loss"])
        if find_spec("matplotlib"):
            machine = torch.cuda.get_device_name() if on_gpu else f"{os.cpu_count()} CPU cores"
            title = (
                f"Policy loss and gradients, hidden {size[1]}\non {machine}: {compute.kernels} kernels, {compute.dtype}"
            )
            plot(results["sweeps"], title, arguments.plot)
            print(f"\nThe plot is in {arguments.plot}")
        else:
            bench.absent["the plot"] = "matplotlib is not installed; its points are in the JSON"
    for name, reason in bench.absent.items():
        print(f"Absent: {name} ({reason})")
    print(f"Ceilings: {bench.flop_rate / 1e12:.3g} TFLOP/s, {bench.byte_rate / 1e9:,.0f} GB/s")
    harness.print_footer(
        arguments, compute, results | {"absent": bench.absent, "ceiling_tflops": bench.flop_rate / 1e12}
    )


if __name__ == "__main__":
    main()

"""`tango-fast eval`: scores trained models on benchmarks, and prints the results beside the paper's."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

from tango_fast.checkpoint.folder import check_out_is_empty, make_numbered_folder
from tango_fast.commands.startup.inputs import try_reward_on_benchmarks
from tango_fast.commands.startup.service import prepare_inference
from tango_fast.config.schema import Config, PaperRow, Role
from tango_fast.data.columns import RequiredColumns
from tango_fast.errors import InputError, collect_log_messages, log, replay_log_messages
from tango_fast.evaluation.cases import GROUPS, MEAN_GROUPS, load_cases
from tango_fast.evaluation.figures import Summary, build_summary, save_evaluation
from tango_fast.evaluation.paper_scores import PAPER_MODELS, published_scores, started_from_papers_model
from tango_fast.evaluation.scoring import score_cases
from tango_fast.grading.graders import Graders
from tango_fast.records import REFERENCE_ASSISTED
from tango_fast.runtime.status import activity

_PUBLISHED_METRICS = ("pass@1", "f1")  # The paper reports only these.


def print_scores(config: Config, out: Path | None, as_json: bool) -> None:
    """Evaluate the models, and print the results as a table or as JSON."""
    summary = evaluate(config, out)
    scored = {benchmark.role for benchmark in summary.benchmarks.values()}
    models = ", ".join(f"{role} {settings['model']}" for role, settings in summary.models.items() if role in scored)
    title = models if summary.step is None else f"{models}, at step {summary.step}"
    if as_json:
        print(json.dumps(asdict(summary)))
    else:
        print(title, *format_table(summary, config.eval.paper_row, _comparable_scores(config, summary)), sep="\n")


def _comparable_scores(config: Config, summary: Summary) -> dict[str, float]:
    """Return the paper's scores for the roles that were scored on its benchmarks and that started from its models."""
    scores: dict[str, float] = {}
    for role, model in PAPER_MODELS.items():
        published = published_scores(config.eval.paper_row, role)
        paper_benchmarks = [*published, *(GROUPS["out_of_domain"] if "out_of_domain mean" in published else ())]
        if summary.benchmarks.keys().isdisjoint(paper_benchmarks):
            continue
        if started_from_papers_model(config, role):
            scores |= published
        else:
            log.info("the paper's scores for the %s are left out, since it is not known to come from %s", role, model)
    return scores


@activity("evaluating")
def evaluate(config: Config, out: Path | None) -> Summary:
    """Score the models on `eval.benchmarks`, and save the summary and every sample in `out` or in a new folder."""
    if not config.eval.benchmarks:
        raise InputError("no benchmark is named: add some, as in `math out_of_domain processbench` or math500:FILE")
    check_out_is_empty(out)
    with collect_log_messages() as messages, closing(Graders(config)) as graders:
        cases = load_cases(
            config, RequiredColumns.for_hooks(graders.hooks.reward), config.data.where, graders.hooks.verdict
        )
        if config.grading.reward:
            log.info("answers are graded by %s, not by the benchmarks' own checks", config.grading.reward)
            cases = [replace(case, check="") for case in cases]
        try_reward_on_benchmarks(config, graders, cases)
        roles: set[Role] = {"generator" if case.solution is None else "verifier" for case in cases}
        service = prepare_inference(config, sorted(roles | {"verifier"} if config.eval.votes else roles), graders.hooks)
    replay_log_messages(messages)
    with service.started() as (client, _):
        rows = score_cases(client, cases)
    summary = build_summary(config, rows)
    summary.warn_about_scores()
    out = out or make_numbered_folder("eval")
    save_evaluation(out.resolve(), summary, rows)
    log.info("every sample is in %s", out)
    return summary


def format_table(summary: Summary, paper_row: PaperRow, paper: Mapping[str, float]) -> Iterator[str]:
    """Yield the lines of the results table.

    It has each benchmark's metrics, then the means of the complete groups of benchmarks, and last the counts of samples
    that went wrong. `paper` has the scores of `paper_row` to show in the last column, by benchmark.
    """
    benchmarks = summary.benchmarks

    def format_line(name: str, cases: object, metric: str, value: float, interval: str = "") -> str:
        published = paper.get(name, "") if metric in _PUBLISHED_METRICS else ""
        return f"{name:28}{cases:>6}  {metric:23}{100 * value:6.1f}  {interval:14}{published:>6}".rstrip()

    paper_header = f"paper ({paper_row})" if paper else ""
    yield f"{'benchmark':28}{'cases':>6}  {'metric':23}{'%':>6}  {'95% interval':14}{paper_header}"
    for name, benchmark in benchmarks.items():
        if benchmark.unscored:
            yield f"{name:28}{benchmark.cases:>6}  no score: {benchmark.unscored}"
        for metric, (value, low, high) in benchmark.figures.items():
            yield format_line(name, benchmark.cases, metric, value, f"{100 * low:.1f} to {100 * high:.1f}")
    for group, names in MEAN_GROUPS.items():
        members = [benchmarks[name].figures if name in benchmarks else {} for name in names]
        shared_metrics = [metric for metric in members[0] if all(metric in member for member in members)]
        for metric in shared_metrics:
            yield format_line(f"{group} mean", "", metric, fmean(member[metric][0] for member in members))
    for name, benchmark in benchmarks.items():
        errors = [f"{count} {cause.replace('_', ' ')}" for cause, count in benchmark.counts.items() if count]
        if errors:
            yield f"{name}: {', '.join(errors)}"
        if benchmark.reference_assisted:
            yield f"{name}: {REFERENCE_ASSISTED}"

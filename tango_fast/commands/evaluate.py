"""`tango-fast eval`: scores trained models on benchmarks, beside the paper's figures."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

from tango_fast.checkpoint.folder import check_empty, new_folder
from tango_fast.commands.startup.inputs import try_reward_on_benchmarks
from tango_fast.commands.startup.service import prepare_inference
from tango_fast.config.schema import Config, PaperRow, Role
from tango_fast.data.load import RequiredColumns
from tango_fast.errors import InputError, collect_log_messages, log, replay_log_messages
from tango_fast.evaluation.cases import MEAN_GROUPS, load_cases, published_scores
from tango_fast.evaluation.figures import Summary, build_summary, save_evaluation
from tango_fast.evaluation.scoring import score_cases
from tango_fast.grading.graders import Graders

_PUBLISHED = ("pass@1", "f1")  # the kinds of figure that the paper gives


def print_scores(config: Config, out: Path | None, as_json: bool) -> None:
    summary = evaluate(config, out)
    used = {each.role for each in summary.benchmarks.values()}
    models = ", ".join(f"{role} {about['model']}" for role, about in summary.models.items() if role in used)
    title = models if summary.step is None else f"{models}, at step {summary.step}"
    print(json.dumps(asdict(summary)) if as_json else "\n".join([title, *table(summary, config.eval.paper_row)]))


def evaluate(config: Config, out: Path | None) -> Summary:
    if not config.eval.benchmarks:
        raise InputError("no benchmark is named: add some, as in `math out_of_domain processbench` or math500:FILE")
    check_empty(out)
    with collect_log_messages() as notes, closing(Graders(config)) as graders:
        reward = graders.hooks.reward
        cases = load_cases(config, RequiredColumns.for_hooks(reward), config.data.where)
        if config.grading.reward:
            log.info("answers are graded by %s, not by the benchmarks' own checks", config.grading.reward)
            cases = [replace(case, check="") for case in cases]
        try_reward_on_benchmarks(config, graders, cases)
        roles: set[Role] = {"generator" if case.solution is None else "verifier" for case in cases}
        service = prepare_inference(config, sorted(roles | {"verifier"} if config.eval.votes else roles), graders.hooks)
    replay_log_messages(notes)
    with service.started() as (client, _):
        rows = score_cases(client, cases)
    summary = build_summary(config, rows)
    summary.warn_of_missing_scores()
    out = out or new_folder("eval")
    save_evaluation(out.resolve(), summary, rows)
    log.info("every sample is in %s", out)
    return summary


def table(summary: Summary, row: PaperRow) -> Iterator[str]:
    paper = published_scores(row)
    benchmarks = summary.benchmarks

    def line(name: str, cases: object, kind: str, value: float, interval: str = "") -> str:
        theirs = paper.get(name, "") if kind in _PUBLISHED else ""
        return f"{name:28}{cases:>6}  {kind:23}{100 * value:6.1f}  {interval:14}{theirs:>6}".rstrip()

    last = f"paper ({row})" if paper else ""
    yield f"{'benchmark':28}{'cases':>6}  {'figure':23}{'%':>6}  {'95% interval':14}{last}"
    for name, each in benchmarks.items():
        if each.unscored:
            yield f"{name:28}{each.cases:>6}  no score: {each.unscored}"
        for kind, (value, low, high) in each.figures.items():
            yield line(name, each.cases, kind, value, f"{100 * low:.1f} to {100 * high:.1f}")
    for group, names in MEAN_GROUPS.items():
        figures = [benchmarks[name].figures if name in benchmarks else {} for name in names]
        for kind in (kind for kind in figures[0] if all(kind in each for each in figures)):
            yield line(f"{group} mean", "", kind, fmean(each[kind][0] for each in figures))
    for name, each in benchmarks.items():
        faults = [f"{count} {fault.replace('_', ' ')}" for fault, count in each.counts.items() if count]
        if faults:
            yield f"{name}: {', '.join(faults)}"

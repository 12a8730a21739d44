"""Own tasks and rewards, the Python API, a teacher behind an endpoint, and choosing among weights."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean

import pytest
from support import distance, exits_with, plain_model, read_jsonl

import tango_fast
from tango_fast.cli import main
from tango_fast.commands.startup.trained import config_for
from tango_fast.config.load import load_config
from tango_fast.data.load import load_examples

VERL = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    right = data_source == "countdown" and int(solution_str) == sum(ground_truth["numbers"]) + extra_info["bonus"]
    return {"score": right, "length": len(solution_str), "pred": solution_str}
"""


pytestmark = pytest.mark.usefixtures("format_1")


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (VERL, {"reward": 1, "parts": {"length": 1}}),
        ("def compute_score(response, row): return len(response) + row['extra_info']['bonus']", {"reward": 5}),
        ("def compute_score(q, gold, text): return len(q) + len(text)", {"reward": 4}),
    ],
    ids=["verl's", "by name", "by position"],
)
def test_a_reward_gets_what_it_asks_for(capfd, code, expected):
    row = {"data_source": "countdown", "prompt": [{"role": "user", "content": "Sum"}], "response": "7"}
    gold = {"numbers": [1, 2], "target": 3}
    write_rows(
        "rows.jsonl", [row | {"reward_model": {"style": "rule", "ground_truth": gold}, "extra_info": {"bonus": 4}}]
    )
    Path("own.py").write_text(code)
    main(["grade", "rows.jsonl", "grading.reward=own.py:compute_score"])
    assert json.loads(capfd.readouterr().out) == {"correct": True, "status": "graded"} | expected


@pytest.mark.slow
def test_training_from_python_on_two_ranks_and_choosing_among_its_weights(capfd):
    from datasets import Dataset

    modulus, seen = 2, []

    def reward(response, row):
        return {"score": len(response) % modulus, "level": row["level"]}

    data = Dataset.from_list([{"question": f"Say {n}", "level": 3} for n in range(6)])
    settings = {
        "run.dir": "new",
        "run.steps": 3,
        "eval.benchmarks": "held.jsonl",
        "eval.every": 1,
        "generator.lr_warmup": 4,
    }
    settings |= {"checkpoint.best": "held/pass@1", "checkpoint.snapshots": 2, "log.samples": 2}
    write_rows("held.jsonl", [{"question": f"Tell {n}", "level": 1} for n in range(9)])
    run = tango_fast.train(
        load_config("config.toml", settings | {"run.processes": 2}), data=data, reward=reward, on_step=seen.append
    )
    rows, samples = read_jsonl(run / "metrics.jsonl"), read_jsonl(run / "samples.jsonl")
    assert seen == rows and [(row["reward/level"], row["lr"]) for row in rows] == [(3, 0.01), (3, 0.0025), (3, 0.005)]
    assert rows[1]["reward"] == rows[1]["accuracy"] and rows[0]["no_signal"] == 1 > rows[1]["no_signal"]
    for group in ([row for row in samples if (row["step"], row["group"]) == (2, n)] for n in (0, 1)):
        mean = fmean(row["reward"] for row in group)
        assert len(group) == 3 and all((row["advantage"] > 0) == (row["reward"] > mean) for row in group)
    assert any("verifications are truncated" in row["message"] for row in read_jsonl(run / "warnings.jsonl"))

    summaries = [json.loads((run / f"eval/step-00000{n}/summary.json").read_text()) for n in range(4)]
    scores, best = (
        [each["benchmarks"]["held"]["figures"]["pass@1"][0] for each in summaries],
        json.loads((run / "best/best.json").read_text()),
    )
    assert (best["step"], best["value"]) == (scores.index(max(scores)), max(scores))
    assert config_for(run / "best").generator.model == str(run / "best/generator")
    out = tango_fast.export(run, "exported", step=2)
    assert distance(*(plain_model(each).state_dict() for each in (out, run / "snapshots/step-000002/generator"))) == 0
    summary = tango_fast.evaluate(run / "checkpoints/step-000002", reward=reward)
    assert summary["step"] == 2 and summary["benchmarks"] == summaries[2]["benchmarks"]

    faster = settings | {"run.steps": 4, "generator.lr": 0.1, "eval.benchmarks": "", "checkpoint.best": ""}
    with pytest.raises(tango_fast.InputError, match="add --allow-lr-change"):
        tango_fast.train(load_config("config.toml", faster), data=data, reward=reward)
    tango_fast.train(load_config("config.toml", faster | {"run.allow_lr_change": True}), data=data, reward=reward)
    assert read_jsonl(run / "metrics.jsonl")[3]["lr"] == pytest.approx(0.075)
    assert json.loads((run / "run.json").read_text())["changes"] == [
        {"after_step": 3, "change": "generator.lr was 0.01 and is now 0.1", "key": "generator.lr"}
    ]


@pytest.mark.slow
def test_loaded_models_serve_several_calls_and_verify_keeps_ids(capfd):
    with tango_fast.Loaded(load_config("config.toml")) as models:
        first, second = (models.verify([("1 + 1?", ["One.", "Two."])]) for _ in range(2))
        with pytest.raises(tango_fast.InputError, match="needs the generator, which was not loaded"):
            models.solve(["1 + 1?"])
    with pytest.raises(tango_fast.InputError, match="closed"):
        models.verify([])
    write_rows("rows.jsonl", [{"id": 17, "question": "1 + 1?", "steps": ["One.", "Two."]}])
    capfd.readouterr()
    main(["verify", "config.toml", "--file", "rows.jsonl", "--json"])
    found = json.loads(capfd.readouterr().out)
    assert first == second and (found["id"], found["verifications"]) == (17, list(first[0].verifications))


def test_a_hub_name_is_a_model_and_only_a_paper_config_has_the_papers_column():
    assert config_for(name := "HuggingFaceTB/SmolLM2-135M-Instruct").verifier.model == name
    assert [config_for(each).eval.paper_row for each in ("tiny", "model", "paper")] == [
        "none",
        "none",
        "grpo_tango_300",
    ]


class Teacher(BaseHTTPRequestHandler):
    """It passes every solution. It is busy for every third request, and down while `server.down` is in the prompt."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt, box = asked["messages"][-1]["content"], "\\boxed{CORRECT}"
        self.server.requests += 1
        status = 503 if self.server.down in prompt else 429 if self.server.requests % 3 == 0 else 200
        self.server.answered += [prompt] if status == 200 else []
        text = (
            f"<step_verification><step>{box}</step></step_verification><final_verification>{box}</final_verification>"
        )
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


def test_an_endpoint_writes_verifications_with_retries_and_resume(capfd):
    write_rows(
        "solved.jsonl", [{"question": f"Q{n}", "answer": 1, "response": f"So \\boxed{{{n % 2}}}"} for n in range(6)]
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Teacher) as server:
        server.requests, server.answered, server.down = 0, [], "Q4"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [
            "distill",
            "config.toml",
            "run.dir=taught",
            "data.train=solved.jsonl",
            "grading.reward=",
            "distill.concurrency=1",
        ]
        command += [
            "distill.role=verifier",
            f"distill.endpoint=http://127.0.0.1:{server.server_port}/v1",
            "verifier.model=big",
        ]
        try:
            with exits_with(1):
                main(command)
            assert "did not answer row 5" in capfd.readouterr().err and len(read_jsonl("taught/answers.jsonl")) == 4
            server.down = "nothing"
            main(command)
        finally:
            server.shutdown()
    assert [sum(f"Q{n} ?<step>So" in prompt for prompt in server.answered) for n in range(5)] == [1] * 5
    assert [row["question"] for row in read_jsonl("taught/distilled.jsonl")] == ["Q1", "Q3", "Q5"]
    examples = load_examples(load_config("config.toml", ["data.train=taught/distilled.jsonl", "sft.role=verifier"]))
    assert len(examples) == 3 and examples[0].verification.startswith("<step_verification>")

"""Small models, made-up batches, and a naive trainer to compare with."""

import json
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tango_fast.commands.startup.models import make_builtin_models
from tango_fast.commands.startup.preflight import builtin_folder, warm_start_folders
from tango_fast.commands.train import prepare_training
from tango_fast.config.load import load_config
from tango_fast.config.schema import Config, GradingConfig, RunConfig
from tango_fast.data.columns import RequiredColumns
from tango_fast.data.load import load_problems
from tango_fast.errors import collect_log_messages, log
from tango_fast.grading.graders import Graders
from tango_fast.model.origin import Origin
from tango_fast.model.synthetic import random_model, tiny_tokenizer
from tango_fast.records import Completion, Group, Response

ROOT = Path(__file__).parent.parent
CPU = RunConfig(device="cpu")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CASES = ROOT / "tests/cases"
ORIGIN = Origin("generator", "{problem}", Config())
VOCABULARY = 384  # more than the tokenizer has, as in Qwen's models


def shared_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data file {name} is not beside this checkout")
    return path


@contextmanager
def exits_with(code):
    with pytest.raises(SystemExit) as ending:
        yield
    assert ending.value.code == code


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def tiny_config(folder, *overrides):
    return load_config(ROOT / "configs/tiny.toml", [f"run.dir={folder}", "run.device=cpu", *overrides])


def write_model(folder, kind, tokenizer=None, **settings):
    tokenizer = tokenizer or tiny_tokenizer()
    shape = {"vocab_size": VOCABULARY, "max_position_embeddings": 4096, "initializer_range": 0.1}
    shape |= {"tie_word_embeddings": kind == "llama", "pad_token_id": tokenizer.eos_token_id}
    model = random_model(kind, 0, tokenizer, **shape | settings)
    with torch.no_grad():  # biases of 0 and norms of 1 would hide a weight that was never loaded
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def plain_logprobs(model, prompt, tokens, temperature=1.0):
    """(log-probs, entropy) from stock transformers, on one whole sequence."""
    ids = torch.from_numpy(np.concatenate([prompt, tokens])).long()
    log_p = (model(ids[None]).logits[0, len(prompt) - 1 : -1] / temperature).log_softmax(-1)
    return log_p.gather(1, ids[len(prompt) :, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def completion(tokens):
    return Completion(np.array(tokens, np.int32), np.full(len(tokens), -6.0, np.float32))


def signs(judgements):
    """The step rewards of one verification's judgements, or None if it has none."""
    return None if judgements is None else tuple(1.0 if passed else -1.0 for passed in judgements)


def random_groups(lengths, seed=0, template=7, verifications=2):
    """One group for each list of response lengths, behind a common template."""
    rng = np.random.default_rng(seed)
    head, groups = rng.integers(0, 256, template), []
    for index, group in enumerate(lengths):
        responses = []
        for length in group:
            ends = tuple(sorted(rng.choice(length, rng.integers(0, min(length, 4) + 1), replace=False).tolist()))
            step_rewards = tuple(
                signs(rng.random(len(ends)) < 0.6) if ends and rng.random() < 0.8 else None
                for _ in range(verifications)
            )
            sample = completion(rng.integers(0, VOCABULARY, length))
            responses.append(Response(sample, float(rng.integers(2)), rng.uniform(0.5, 1.5), ends, step_rewards))
        prompt = np.concatenate([head, rng.integers(0, 256, rng.integers(1, 9))]).astype(np.int32)
        groups.append(Group(index, prompt, tuple(responses)))
    return groups


def naive_advantages(groups, estimator, alpha):
    """The estimators' table, token by token in float64: {response: [length]}."""
    outcome, step = {}, {}

    def normalised(values, pool):
        pool = np.array(pool)
        if estimator == "reinforce_pp":
            return np.array(values)
        if len(pool) == 1:
            return np.array(values) * (estimator == "grpo") / (1 + 1e-6)
        gain = 1 / (pool.std(ddof=1) + 1e-6) if estimator == "grpo" else len(pool) / (len(pool) - 1)
        return (np.array(values) - pool.mean()) * gain

    for group in groups:
        rewards = {r: [[value / len(row) for value in row] for row in r.step_rewards if row] for r in group.responses}
        pool = [value for rows in rewards.values() for row in rows for value in row]
        for r in group.responses:
            outcome[r] = np.full(len(r), normalised(r.reward, [other.reward for other in group.responses]))
            step[r] = np.zeros(len(r))
            for row in rewards[r]:
                for end, value in zip(r.step_ends, normalised(row, pool), strict=True):
                    step[r][: end + 1] += value / len(r.step_rewards) * (10 if estimator == "rloo" else 1)
    if estimator == "reinforce_pp":
        for part in (outcome, step):
            tokens = np.concatenate(list(part.values()))
            part.update({r: (x - tokens.mean()) / np.sqrt(tokens.var(ddof=1) + 1e-8) for r, x in part.items()})
    return {r: torch.from_numpy((1 - alpha) * outcome[r] + alpha * step[r]).float() for r in outcome}


def naive_loss(logp, entropy, old, ref, advantage, weight, clip, kl_kind, kl_coef, entropy_coef):
    ratio, d = (logp - old).exp(), ref - logp
    kl = {"low_var_kl": (d.exp() - d - 1).clamp(-10, 10), "mse": d * d / 2, "kl": -d, "abs": d.abs()}[kl_kind]
    surrogate = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - clip, 1 + clip))
    return weight * surrogate + kl_coef * kl - entropy_coef * entropy


def naive_update(model, reference, groups, settings, algorithm, alpha):
    """One batch with no packing, sharing, fusing or sharding. Returns each step's (loss, norm, gradients)."""
    advantages = naive_advantages(groups, algorithm.estimator, alpha)
    betas = settings.beta1, settings.beta2
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr, betas, weight_decay=settings.weight_decay)

    def run(which, group, response):
        return plain_logprobs(which, group.prompt, response.completion.tokens, settings.temperature)

    with torch.no_grad():
        old, ref = ({r: run(m, g, r)[0] for g in groups for r in g.responses} for m in (model, reference))
    steps, a = [], algorithm
    for part in list(range(a.mini_batches)) * a.epochs:
        losses = []
        for group in groups:
            for r in group.responses if group.index * a.mini_batches // a.problems == part else ():
                weight = r.weight
                if a.importance_cap:
                    weight *= (old[r] - torch.from_numpy(r.completion.logprobs)).exp().clamp(max=a.importance_cap)
                terms = old[r], ref[r], advantages[r], weight, a.clip, a.kl_kind, a.kl_coef, a.entropy_coef
                losses.append(naive_loss(*run(model, group, r), *terms))
        loss = (torch.cat(losses) if a.loss_mean == "token" else torch.stack([x.mean() for x in losses])).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.grad_clip)
        gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
        steps.append((loss.item(), norm.item(), gradients))
        optimizer.step()
        optimizer.zero_grad()
    return steps


def record_gradients(policy):
    """A list that receives the whole gradient that each optimizer step is given."""
    seen = []
    trained = {name: p for name, p in policy.model.named_parameters() if p.requires_grad}
    device = policy.world.compute.device
    policy.optimizer.register_step_pre_hook(
        lambda *_: seen.append({name: p.grad.to(device).full_tensor().clone() for name, p in trained.items()})
    )
    return seen


def distance(found, expected):
    """The relative error between two dicts of tensors."""
    assert found.keys() == expected.keys()
    a, b = (torch.cat([tensors[name].flatten().double().cpu() for name in expected]) for tensors in (found, expected))
    return ((a - b).norm() / b.norm()).item()


def descendants(pid):
    children = [int(c) for path in Path(f"/proc/{pid}/task").glob("*/children") for c in path.read_text().split()]
    return children + [grandchild for child in children for grandchild in descendants(child)]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def cached_model(role):
    make_builtin_models()
    return warm_start_folders(builtin_folder())[role]


def prepared(config):
    return prepare_training(config)[0]


@contextmanager
def logged():
    """A list that gets the texts of what is logged, at the end."""
    texts = []
    level = log.level
    log.setLevel("INFO")
    try:
        with collect_log_messages() as notes:
            yield texts
    finally:
        log.setLevel(level)
    texts += [note.text for note in notes]


def notes_of(config):
    with logged():
        return [note.text for note in prepare_training(config)[1].messages]


def problems_and_notes(data, gold="required"):
    with logged() as notes:
        problems = load_problems(Config(data=data), RequiredColumns(gold))
    return problems, notes


def graders_of(*settings, **named):
    return closing(Graders(Config(grading=GradingConfig(*settings, **named))))


class KernelFloat(float):
    """Compiled kernels see a float argument as a tensor, but the interpreter passes it as it is."""

    def to(self, dtype):
        return float(self)

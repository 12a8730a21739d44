"""Tests that the heads stay close to fp32 in bf16, where a trained model's logits would be rounded in steps of 0.25."""

from dataclasses import replace

import pytest
import torch
from support import CPU, DEVICE

from benchmarks.heads import Inputs
from tango_fast.runtime.devices import choose_compute
from tango_kernels import policy_loss, token_logprobs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_plainly(x, dtype, softcap=None):
    """Return the log-probs and the gradients, with the logits computed by one matmul in `dtype`."""
    x = x.to(dtype)
    logits = (x.hidden @ x.weight.T).float()
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    logp = logits.log_softmax(-1).gather(1, x.tokens[:, None])[:, 0]
    return logp.detach(), *x.gradients(-0.37 * (x.advantages * logp).sum())


def run_fused(x, **options):
    result = policy_loss(x.hidden, x.weight, x.tokens, x.advantages, **options)
    return result.logprobs, *x.gradients(0.37 * result.loss)


def run_unfused(x, **options):
    logp, _ = token_logprobs(x.hidden, x.weight, x.tokens, **options)
    return logp.detach(), *x.gradients(-0.37 * (x.advantages * logp).sum())


def find_errors(found, expected):
    """Return the mean error of the log-probs, and the relative error of each gradient."""
    gradients = ((a.float() - b).norm() / b.norm() for a, b in zip(found[1:], expected[1:], strict=True))
    return torch.stack([(found[0] - expected[0]).abs().mean(), *gradients]).cpu()


def compare(x, head=run_fused, softcap=None, **options):
    """Return our errors in bf16, and those of plainly rounded logits."""
    x = x.to(torch.bfloat16)
    expected = run_plainly(x, torch.float32, softcap)
    found = head(x, softcap=softcap, **options), run_plainly(x, torch.bfloat16, softcap)
    return [find_errors(each, expected) for each in found]


def make_peaked_inputs():
    return Inputs.peaked((96, 128, 2001), replace(choose_compute(CPU), device=DEVICE))


@pytest.mark.parametrize(("head", "softcap"), [(run_fused, None), (run_unfused, None), (run_fused, 50.0)])
def test_sampled_tokens_are_ten_times_closer_than_with_rounded_logits(head, softcap, backend):
    ours, rounded = compare(make_peaked_inputs(), head, softcap, backend=backend)
    assert ours[0] < rounded[0] / 10
    is_truncated = backend == "triton" and DEVICE.type == "cpu"  # The interpreter's casts to bf16 do not round.
    assert (ours[1:] < (0.007 if is_truncated else 0.005)).all() and (rounded[1:] > 0.01).all()


@pytest.mark.parametrize("kind", ["peaked", "flat", "wide", "negative"])
def test_unlikely_tokens_are_no_worse_than_with_rounded_logits(kind):
    x = make_peaked_inputs()
    x = replace(x, tokens=torch.randint_like(x.tokens, len(x.weight)))
    if kind in ("flat", "wide"):  # The logits lie around 0 already, and the token's own is often far from the top.
        hidden = torch.randn_like(x.hidden[:, 1:]) * (5 if kind == "wide" else 1)
        x = replace(x, hidden=hidden, weight=x.weight[:, 1:])
    if kind == "negative":  # GPT-2's logits are around -100.
        x.weight.detach()[:, 0] -= 8
    ours, rounded = compare(x)
    assert ours[0] < rounded[0]
    # The fused loss rounds dX a second time when it is scaled, which shows only where the logits are nearly exact.
    assert (ours[1:] <= (1.05 * rounded[1:]).clamp(min=0.0035)).all()


@pytest.fixture(scope="module")
def real_inputs():
    """Return a real model's hidden states on its own samples."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    topics = "the sum of the first 40 odd numbers", "why the sky is blue", "a function that sorts a list", "Rome's fall"
    chats = [[{"role": "user", "content": f"Explain {topic}, step by step."}] for topic in topics * 4]
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": 128, "max_new_tokens": 128}
    output = model.generate(**prompts.to(DEVICE), **sampling, output_hidden_states=True, return_dict_in_generate=True)
    hidden = torch.stack([layers[-1][:, -1] for layers in output.hidden_states], 1).flatten(0, 1)
    tokens = output.sequences[:, -128:].flatten()
    return Inputs(hidden, model.lm_head.weight, tokens, torch.randn(len(tokens), device=DEVICE), None)


@pytest.mark.long
def test_a_real_models_samples_are_ten_times_closer(real_inputs):
    ours, rounded = compare(real_inputs)
    print(f"ours {ours.tolist()}, rounded {rounded.tolist()}")
    assert ours[0] < rounded[0] / 10 and (ours[1:] < 0.004).all()


@pytest.mark.long
def test_an_eighth_of_a_real_vocabulary_is_within_one_percent(real_inputs):
    x = real_inputs.to(torch.bfloat16)
    options = {"vocab_share": 0.125, "seed": 0, "chunk_rows": len(x.tokens)}
    expected = run_plainly(x, torch.float32)
    errors = [find_errors(run_fused(x.to(dtype), **options), expected) for dtype in (torch.float32, torch.bfloat16)]
    print(f"in fp32 {errors[0].tolist()}, in bf16 {errors[1].tolist()}")
    assert all((each[1:] < 0.01).all() for each in errors)

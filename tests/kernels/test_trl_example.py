"""Tests of examples/trl_fused_loss.py against TRL's own GRPOTrainer."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from support import ROOT, distance, write_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from benchmarks.harness import peak_bytes
from benchmarks.update import MatmulCounter
from tango_fast.model.synthetic import tiny_tokenizer

TRAINERS = "fused", "stock"
PROMPT = 4
LENGTHS = (9, 2, 0, 5, 7, 1)  # mask_truncated_completions leaves a completion of no tokens.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Return a function that writes a small random model of a given kind once, and returns its folder."""
    return cache(lambda kind="qwen2", **config: write_model(tmp_path_factory.mktemp(kind), kind, **config))


def make_trainer(name, folder, lora=None, chunk_rows=10, processor=None, **settings):
    from datasets import Dataset  # These imports are slow, and every test run collects this file.
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    from examples.trl_fused_loss import FusedGRPOTrainer

    machine = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    trainer = {"fused": FusedGRPOTrainer, "stock": GRPOTrainer}[name](
        str(folder),
        reward_funcs=lambda completion_ids, **_: [float(sum(ids) % 5) for ids in completion_ids],
        args=GRPOConfig(str(folder / "run"), **machine | settings),
        train_dataset=Dataset.from_dict({"prompt": ["A", "B C D", "E F", "G"] * 2}),
        processing_class=processor or tiny_tokenizer(),
        peft_config=LoraConfig(**lora) if lora else None,
    )
    trainer.chunk_rows = chunk_rows
    trainer.current_gradient_accumulation_steps = 2  # `train` would set this.
    trainer.model.train()
    return trainer


def make_batch(lengths=LENGTHS):
    """Return a padded micro-batch. Its old, reference and sampler log-probs lie around a random model's."""
    torch.manual_seed(0)
    shape = len(lengths), max(lengths)
    batch = {
        "prompt_ids": torch.randint(256, (len(lengths), PROMPT)),
        "prompt_mask": (torch.arange(PROMPT) >= torch.randint(PROMPT, (len(lengths), 1))).long(),
        "completion_ids": torch.randint(256, shape),
        "completion_mask": (torch.arange(shape[1]) < torch.tensor(lengths)[:, None]).long(),
        "advantages": torch.randn(len(lengths)),
        "num_items_in_batch": torch.tensor(3 * sum(lengths)),
    }
    return batch | {f"{name}_per_token_logps": 0.3 * torch.randn(shape) - 6 for name in ("old", "ref", "sampling")}


def gradients_of(model):
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: (g.full_tensor() if hasattr(g, "full_tensor") else g).clone() for name, g in gradients.items()}


def run_batch(trainer, batch, scale=0.37):
    """Return the gradients and the metrics of one micro-batch. The loss is scaled, as a caller may scale it."""
    trainer.model.zero_grad()
    trainer._metrics["train"].clear()
    loss = trainer.compute_loss(trainer.model, batch)
    (scale * loss).backward()
    return gradients_of(trainer.model), {"loss": [loss.item()], **trainer._metrics["train"]}


def run_training(trainer):
    """Train, and return each optimizer step's gradients and the logged metrics, apart from times."""
    gradients = {}
    trainer.create_optimizer().register_step_pre_hook(
        lambda *_: gradients.update({(trainer.state.global_step, k): g for k, g in gradients_of(trainer.model).items()})
    )
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    return gradients, {name: [step[name] for step in steps if name in step] for name in steps[0] if not is_timing(name)}


def is_timing(name):
    return any(word in name for word in ("time", "second", "mfu"))


def assert_same(actual, expected, tolerance=1e-4):
    assert 0 < distance(actual[0], expected[0]) < tolerance  # It would be 0 if TRL's kernel had run in both.
    assert actual[1].keys() == expected[1].keys()
    for name, values in expected[1].items():
        assert actual[1][name] == pytest.approx(values, rel=tolerance, abs=tolerance / 10, nan_ok=True), name


SHORT_RUN = {
    "max_steps": 2,
    "logging_steps": 1,
    "max_completion_length": 9,
    "generation_kwargs": {"eos_token_id": list(range(60))},  # Completions then differ in length.
}
# Two optimizer steps share one generation, so the second has old log-probs that differ from the policy's.
OFF_POLICY = {"beta": 0.04, "temperature": 0.8, "gradient_accumulation_steps": 2, "steps_per_generation": 4}
OFF_POLICY |= {"optim": "sgd", "learning_rate": 0.05, "per_device_train_batch_size": 4, "num_generations": 4}


@pytest.mark.parametrize("settings", [{"chunk_rows": None}, OFF_POLICY], ids=["defaults", "off-policy with KL"])
def test_training_gives_trls_gradients_and_logs(folder, settings):
    assert_same(*(run_training(make_trainer(name, folder(), **SHORT_RUN | settings)) for name in TRAINERS))


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("granite", {"logits_scaling": 8.0}),
        ("cohere", {"logit_scale": 0.0625, "tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 1.0}),
        ("phi", {}),  # Its head has a bias.
        ("phi", {"unpadded_vocab_size": 300}),
        ("mixtral", {"num_local_experts": 4, "router_aux_loss_coef": 0.5}),
    ],
    ids=str,
)
def test_each_kind_of_head(folder, kind, config):
    trainers = [make_trainer(name, folder(kind, **config), temperature=0.7) for name in TRAINERS]
    assert_same(*(run_batch(trainer, make_batch()) for trainer in trainers))


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "grpo", "beta": 0.04, "delta": 1.3},
        {"loss_type": "bnpo", "entropy_coef": 0.5, "off_policy_mask_threshold": 0.1},
        {"loss_type": "luspo", "importance_sampling_level": "sequence"},
        {"loss_type": "vespo"},
        {"top_entropy_quantile": 0.4},
        {"chunk_rows": 4},  # This is shorter than some completions.
        *(pytest.param({"loss_type": name}, marks=pytest.mark.long) for name in ("dr_grpo", "cispo", "sapo")),
    ],
    ids=str,
)
def test_each_kind_of_loss(folder, settings):
    batch = make_batch()
    batch["tool_mask"] = (torch.rand(batch["completion_ids"].shape) < 0.8).long()
    assert_same(*(run_batch(make_trainer(name, folder(), **settings), batch) for name in TRAINERS))


def test_the_adaptive_entropy_bonus_is_updated_once_for_each_micro_batch(folder):
    settings = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.25}
    trainers = [make_trainer(name, folder(), **settings) for name in TRAINERS]
    for _ in range(2):
        assert_same(*(run_batch(trainer, make_batch()) for trainer in trainers))
    assert trainers[0].entropy_coef == 0.5


def test_vllms_importance_sampling_correction(folder):
    trainers = [make_trainer(name, folder()) for name in TRAINERS]
    batch = make_batch()
    del batch["old_per_token_logps"]  # By default, the correction uses the log-probs that are being computed.
    batch["sampling_per_token_logps"][0, 1] = torch.nan  # vLLM could not score this token.
    uncorrected = run_batch(trainers[0], batch)
    for trainer in trainers:
        trainer.use_vllm = True  # The loss needs only the engine's log-probs. A long test runs the engine.
    actual, expected = (run_batch(trainer, batch) for trainer in trainers)
    assert_same(actual, expected)
    assert distance(actual[0], uncorrected[0]) > 0.1


@pytest.mark.parametrize("trained", [None, ["lm_head"]], ids=["frozen head", "trained head"])
def test_lora(folder, trained):
    lora = {"target_modules": "all-linear", "modules_to_save": trained, "init_lora_weights": False}
    actual, expected = (run_batch(make_trainer(name, folder(), lora), make_batch()) for name in TRAINERS)
    assert_same(actual, expected)
    assert any("lm_head" in name for name in actual[0]) == bool(trained)


@pytest.mark.parametrize(("fp32_head", "tolerance"), [(True, 1e-5), (False, 2e-2)])
def test_bf16_with_and_without_cast_lm_head_to_fp32(folder, fp32_head, tolerance):
    settings = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}, "cast_lm_head_to_fp32": fp32_head}
    batch = make_batch()
    del batch["old_per_token_logps"]  # Otherwise rounding could move a token across the clip range.
    actual, expected = (run_batch(make_trainer(name, folder(), **settings), batch)[0] for name in TRAINERS)
    assert distance(actual, expected) < 2e-2
    assert distance(*({"head": side["lm_head.weight"]} for side in (actual, expected))) < tolerance


def test_in_bf16_the_old_and_reference_log_probs_are_rounded_as_the_policys_are(folder):
    trainer = make_trainer("fused", folder(), bf16=True, **SHORT_RUN | OFF_POLICY | {"max_steps": 1})
    assert run_training(trainer)[1]["kl"] == [pytest.approx(0, abs=1e-7)]


def test_evaluation_and_batches_with_nothing_to_learn(folder):
    fused, stock = (make_trainer(name, folder()) for name in TRAINERS)
    batch = make_batch()
    for change in ({"advantages": torch.zeros(len(LENGTHS))}, {"completion_mask": 0 * batch["completion_mask"]}):
        gradients, _ = run_batch(fused, batch | change)
        assert "lm_head.weight" in gradients and not any(gradient.any() for gradient in gradients.values())
    with torch.no_grad():
        torch.testing.assert_close(*(t.compute_loss(t.model.eval(), batch) for t in (fused, stock)))


def test_a_subclass_may_change_the_loss_unless_completions_then_depend_on_each_other(folder):
    def run(name, change):
        trainer = make_trainer(name, folder())

        class Subclass(type(trainer)):
            def _compute_loss(self, model, inputs):
                return change(super()._compute_loss(model, inputs))

        trainer.__class__ = Subclass
        return run_batch(trainer, make_batch())

    assert_same(*(run(name, lambda loss: 3 * loss) for name in TRAINERS))
    with pytest.raises(ValueError, match="sum over completions"):
        run("fused", torch.square)


def test_what_cannot_match_trl_is_refused(folder):
    from accelerate.utils.deepspeed import HfDeepSpeedConfig
    from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

    with pytest.raises(ValueError, match="adapter to `lm_head`"):
        make_trainer("fused", folder(), {"target_modules": ["lm_head"]})
    trainer = make_trainer("fused", folder())
    batch = make_batch()
    with pytest.raises(ValueError, match="top_p"):
        run_batch(trainer, batch | {"sampling_mask": batch["completion_ids"][..., None]})
    zero_3 = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})
    set_hf_deepspeed_config(zero_3)
    try:
        with pytest.raises(ValueError, match="ZeRO-3"):
            run_batch(trainer, batch)
    finally:
        unset_hf_deepspeed_config()
    trainer.model.half()
    with pytest.raises(ValueError, match="use bfloat16"):
        run_batch(trainer, batch)


def count_flops(trainer, batch):
    with MatmulCounter() as counter:
        run_batch(trainer, batch)
    return counter.flops


@pytest.mark.parametrize(("width", "repeats"), [(16, 8), (256, 1)])
def test_a_half_padded_batch_takes_less_work_and_memory_than_in_trl(folder, monkeypatch, width, repeats):
    """TRL drops padding only on a GPU, so it is made to drop it here. Its tile is shrunk to one completion's logits."""
    vocabulary, lengths = 32768, (16, 2, 10, 4) * repeats
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda _: True)
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", vocabulary * max(lengths) // sum(lengths))
    for module in ("trl.kernels.chunked_logprob", "examples.trl_fused_loss"):
        monkeypatch.setattr(f"{module}.TOKEN_CHUNK_SIZE", sum(lengths))
    model = folder(vocab_size=vocabulary, hidden_size=width)
    fused, stock = (make_trainer(name, model, chunk_rows=None) for name in TRAINERS)
    batch = make_batch(lengths)
    one_matmul = 2 * sum(lengths) * width * vocabulary
    assert count_flops(stock, batch) - count_flops(fused, batch) == pytest.approx(one_matmul, rel=0.01)

    def peak(trainer):  # The gradients exist already, as they do from the second micro-batch on.
        trainer.model.activation_checkpointing_enable()  # This is TRL's default, which `train` would apply.
        return peak_bytes(lambda: trainer.compute_loss(trainer.model, batch).backward(), torch.device("cpu"))

    assert peak(fused) <= peak(stock)


@pytest.mark.long
def test_a_compiled_model(folder):
    fused, stock = (make_trainer(name, folder()) for name in TRAINERS)
    fused.model.compile(backend="aot_eager")
    for lengths in (LENGTHS, (3, 8, 8)):
        assert_same(*(run_batch(trainer, make_batch(lengths)) for trainer in (fused, stock)))


@pytest.mark.long
def test_a_prompt_with_an_image(tmp_path):
    from PIL import Image
    from transformers import CLIPImageProcessorPil, LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor

    tokenizer = tiny_tokenizer(["<image>"])
    image_id = tokenizer.convert_tokens_to_ids("<image>")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision, text = sizes | {"image_size": 8, "patch_size": 8}, sizes | {"vocab_size": len(tokenizer)}
    LlavaForConditionalGeneration(
        LlavaConfig(vision_config=vision, text_config=text, image_token_index=image_id)
    ).save_pretrained(tmp_path)
    images = CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    processor = LlavaProcessor(images, tokenizer, patch_size=8, chat_template="<image>")
    batch = make_batch() | {"images": [[Image.new("RGB", (8, 8), (40 * i, 0, 99))] for i in range(len(LENGTHS))]}
    batch["prompt_ids"][:, -1] = image_id
    actual, expected = (run_batch(make_trainer(name, tmp_path, processor=processor), batch) for name in TRAINERS)
    assert_same(actual, expected)
    assert any("vision_tower" in name for name in actual[0])


def run_in_new_processes(function, folder, count):
    """Run a function of this file on `count` ranks."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    paths = os.pathsep.join(str(path) for path in (ROOT, ROOT / "tests"))
    env = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*launcher, f"--nproc-per-node={count}", __file__, function.__name__, folder]
    subprocess.run(command, env=env, check=True, timeout=500)


def compare_on_two_ranks(folder):
    trainers = []

    def train(name):
        trainers.append(make_trainer(name, folder, **SHORT_RUN | OFF_POLICY, ddp_find_unused_parameters=True))
        return run_training(trainers[-1])

    assert_same(*map(train, TRAINERS))
    assert isinstance(trainers[0].model_wrapped, torch.nn.parallel.DistributedDataParallel)

    # The ranks have different numbers of chunks. With 4 rows, only the first rank splits a completion.
    batch = make_batch((LENGTHS, (3, 1, 1, 2, 1, 1))[torch.distributed.get_rank()])
    mesh = init_device_mesh("cpu", (2,))
    for shard_head, chunk_rows in ((False, 10), (True, 10), (False, 4)):
        trainers = [make_trainer(name, folder, chunk_rows=chunk_rows) for name in TRAINERS]
        for model in (trainer.model for trainer in trainers):
            for module in (*model.model.layers, *([model.lm_head] if shard_head else []), model):
                fully_shard(module, mesh=mesh)
        assert_same(*(run_batch(trainer, batch) for trainer in trainers))


@pytest.mark.long
def test_ddp_and_fsdp_on_two_ranks(folder):
    run_in_new_processes(compare_on_two_ranks, folder(), 2)


def compare_with_vllm(folder):
    """Compare the two losses on vLLM's completions, and then train with vLLM."""
    from benchmarks.peers_trl import _configure_cpu_vllm

    _configure_cpu_vllm()
    stock = make_trainer("stock", folder, beta=0.04)
    stock.use_vllm = True
    engine = {"use_vllm": True, "vllm_max_model_length": 64, "vllm_gpu_memory_utilization": 0.05}
    fused = make_trainer("fused", folder, beta=0.04, max_completion_length=9, max_steps=1, **engine)
    batch = fused._prepare_inputs(next(iter(fused.get_train_dataloader())))
    assert_same(*(run_batch(trainer, batch) for trainer in (fused, stock)))
    fused.args.logging_steps = 1
    gradients, metrics = run_training(fused)
    assert any(gradient.any() for gradient in gradients.values())
    assert metrics["sampling/importance_sampling_ratio/mean"] == [pytest.approx(1, abs=0.1)]


@pytest.mark.long
@pytest.mark.vllm
def test_with_a_real_vllm_engine(folder):
    run_in_new_processes(compare_with_vllm, folder(), 1)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))

"""TRL's GRPOTrainer with tango_kernels' fused loss. Use `FusedGRPOTrainer` where you had `GRPOTrainer`.

It implements TRL's default loss, "dapo", for models whose logits are the plain output of a linear head. It logs none
of the loss's metrics.
"""

from typing import Any

import torch
from torch import Tensor
from trl import GRPOTrainer

from tango_kernels import policy_loss


class FusedGRPOTrainer(GRPOTrainer):
    """A GRPOTrainer whose loss is fused with the LM head. It refuses the settings that the fused loss lacks."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        args = self.args
        unsupported = {
            "loss_type": args.loss_type != "dapo",
            "importance_sampling_level": args.importance_sampling_level != "token",
            "use_bias_correction_kl": args.beta and args.use_bias_correction_kl,
            "vllm_importance_sampling_correction": args.use_vllm and args.vllm_importance_sampling_correction,
            "top_entropy_quantile": args.top_entropy_quantile < 1,
            "off_policy_mask_threshold": args.off_policy_mask_threshold is not None,
            "delta": args.delta is not None,
            "entropy_coef": self._entropy_bonus_enabled,
            "router_aux_loss_coef": self.aux_loss_enabled,
        }
        for name, is_set in unsupported.items():
            if is_set:
                raise ValueError(f"the fused loss does not support this value of {name}: turn the option off")

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        tokens = inputs["completion_ids"]
        ids = torch.cat([inputs["prompt_ids"], tokens], dim=1)
        mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
        trained = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        head = self.accelerator.unwrap_model(model).get_output_embeddings()
        with self.accelerator.autocast():
            outputs = model(ids, attention_mask=mask, output_hidden_states=True, logits_to_keep=1, use_cache=False)
            result = policy_loss(
                outputs.hidden_states[-1][:, -tokens.shape[1] - 1 : -1],
                head.weight,
                tokens.masked_fill(trained == 0, -100),
                inputs["advantages"].view(len(tokens), -1),
                bias=head.bias,
                old_logprobs=inputs.get("old_per_token_logps"),
                ref_logprobs=inputs.get("ref_per_token_logps"),
                temperature=self.temperature,
                clip=self.epsilon_low,
                clip_high=self.epsilon_high,
                kl_coef=self.beta,
            )
        share = self.current_gradient_accumulation_steps / self.args.steps_per_generation if model.training else 1
        return result.loss * self.accelerator.num_processes / (inputs["num_items_in_batch"].clamp(min=1) * share)

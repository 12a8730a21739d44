"""The policy update of one batch, which accepts its groups in whatever order they finish.

Every rank is given the same groups and balances them alike, so each shard group issues the same collectives. A round
is one micro-batch on each rank that trains. While sampling goes on, at most one runs after each exchange of the ranks'
reports (see rollout/decide.py). The result does not depend on the order or the packing, up to rounding, because
  - gradients are sums over tokens, divided by the mini-batch's count only at the optimizer step;
  - a group's mini-batch follows from its index;
  - no weight changes until every group has been added and has its old log-probs.
With `algorithm.vocab_share` that holds for the mean over its draws, since each micro-batch draws its own sample.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from tango_fast.algorithm.advantages import (
    advantage_params,
    has_signal,
    needs_whole_batch,
    token_advantages,
    with_custom_advantages,
)
from tango_fast.algorithm.schedule import derive_seed, seeded_chance
from tango_fast.config.hooks import Hook, Hooks
from tango_fast.config.schema import AlgorithmConfig, Role
from tango_fast.errors import Fault, StepFailed, log, warn
from tango_fast.model.packing import PackedBatch
from tango_fast.records import AdvantageParams, Group, Response, UpdateStats
from tango_fast.runtime.devices import upload
from tango_fast.runtime.redaction import describe_user_error, format_user_traceback
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.losses import policy_head
from tango_fast.trainer.micro_batches import Round, balance_micro_batches, forward_flops, micro_batches_for_rank
from tango_fast.trainer.policy import DeviceBatch, Policy

# A round starts early once this share of a mini-batch is waiting. Smaller rounds would be mostly communication.
_EARLY_ROUND_SHARE = 0.25
# An early round is picked from this many rounds' worth of groups, since the device idles while we balance them.
_ROUNDS_TO_BALANCE = 8
_TOKEN_MEANS = ("logprob_gap", "entropy", "kl", "clip_fraction", "advantage_abs", "importance_truncated")
_NO_HOOKS = Hooks()


def _token_count(group: Group) -> int:
    return len(group.prompt) + sum(map(len, group.responses))


@dataclass(eq=False)
class _MicroBatch:
    packed: PackedBatch
    is_filler: bool  # A filler has no weight, and only keeps this rank in a round's collectives.
    ref_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    backward_passes: int = 0


@dataclass(eq=False)
class _MiniBatch:
    """The groups of one optimizer step."""

    index: int
    groups: list[Group] = field(default_factory=list)  # A group that is left out is here too, and counts in the mean.
    waiting: list[Group] = field(default_factory=list)  # These are to be trained on, but are in no micro-batch yet.
    micro_batches: list[_MicroBatch] = field(default_factory=list)  # These are this rank's.


class Update:
    """Accumulates one step's gradient as groups are added, and then takes the optimizer steps.

    Call `add` as groups finish, `backward_on` whenever `has_work_for` is true, and `finish` once all are added.
    """

    def __init__(
        self,
        policy: Policy,
        algorithm: AlgorithmConfig,
        alpha: float,
        trace: Trace,
        seed: int = 0,
        hooks: Hooks = _NO_HOOKS,
        role: Role = "generator",
        step: int = 1,
    ) -> None:
        self.params: dict[Response, AdvantageParams] = {}
        self._policy = policy
        self._algorithm = algorithm
        self._alpha = alpha
        self._trace = trace
        self._seed = seed
        self._hooks = hooks
        self._with_custom_advantages = partial(
            with_custom_advantages, hook=hooks.advantage, alpha=alpha, role=role, step=step
        )
        self._needs_whole_batch = needs_whole_batch(algorithm.estimator)
        self._mini_batches = [_MiniBatch(index) for index in range(algorithm.mini_batches)]
        self._loss_weights: dict[Response, float] = {}  # Only the responses that are trained on are here.
        self._flops = 0.0
        self._backward_numbers = itertools.count()
        self._hook_failure: Fault | None = None
        self._loss = torch.zeros((), dtype=torch.float64, device=policy.world.compute.device)
        self._token_sums = self._loss.new_zeros(len(_TOKEN_MEANS))

    @property
    def groups(self) -> list[Group]:
        """Every group that has been added, in the order of their indices."""
        groups = (group for mini_batch in self._mini_batches for group in mini_batch.groups)
        return sorted(groups, key=lambda group: group.index)

    def add(self, groups: Sequence[Group]) -> None:
        """Compute the groups' advantages, unless those need the whole batch, and queue the groups for training."""
        algorithm = self._algorithm
        if self._hooks.advantage:
            with self._deferring_failure(self._hooks.advantage):
                groups = list(map(self._with_custom_advantages, groups))
        if not self._needs_whole_batch:
            self.params |= advantage_params(groups, algorithm.estimator, algorithm.divide_by_std)
        for group in groups:
            mini_batch = self._mini_batches[group.index * algorithm.mini_batches // algorithm.problems]
            mini_batch.groups.append(group)
            share = algorithm.zero_advantage_share
            keep_chance = 1.0 if share == 1 or self._has_signal(group) else share
            responses = self._unmasked_responses(group)
            if responses and seeded_chance(keep_chance, self._seed, group.index):
                mini_batch.waiting.append(replace(group, responses=responses))
                self._loss_weights |= dict.fromkeys(responses, 1 / keep_chance)

    def has_work_for(self, ranks: range) -> bool:
        """Return whether enough groups are waiting for a round of micro-batches on these ranks to be worthwhile."""
        return self._ready_mini_batch(ranks) is not None

    def backward_on(self, ranks: range) -> None:
        """Run one round of micro-batches on these ranks, which must be complete shard groups. Every rank must call it.

        Where the backward pass has to wait, for an earlier optimizer step or for the whole batch's advantages, this
        computes only the reference's and the old log-probs, and `finish` does the rest.
        """
        mini_batch = self._ready_mini_batch(ranks)
        assert mini_batch, "has_work_for is false"
        waiting = mini_batch.waiting
        tokens_so_far = list(accumulate(map(_token_count, waiting)))
        count = 1 + bisect_left(tokens_so_far, _ROUNDS_TO_BALANCE * self._tokens_per_round(ranks))
        first, *later = self._balance(waiting[:count], ranks)
        waiting[:count] = [group for round_ in later for groups in round_ for group in groups]
        with self._trace.span("update", phase="update"):
            self._run_micro_batches(mini_batch, [first], ranks)

    def finish(self) -> UpdateStats:
        """Run the remaining backward passes on all ranks, take the optimizer steps, and return the metrics."""
        all_ranks = range(self._policy.world.size)
        steps = []
        with self._trace.span("update", phase="update"):
            if self._needs_whole_batch:
                self.params = advantage_params(self.groups, self._algorithm.estimator)
            for mini_batch in self._mini_batches:
                self._run_micro_batches(mini_batch, self._balance(mini_batch.waiting, all_ranks), all_ranks)
                if mini_batch.groups and not mini_batch.micro_batches:  # The optimizer needs a gradient, if only of 0.
                    fillers_only: Round = [[] for _ in all_ranks]
                    self._run_micro_batches(mini_batch, [fillers_only], all_ranks)
            for epoch in range(self._algorithm.epochs):
                for mini_batch in (mini_batch for mini_batch in self._mini_batches if mini_batch.micro_batches):
                    for micro_batch in mini_batch.micro_batches:
                        if micro_batch.backward_passes == epoch:  # Otherwise this epoch's pass has run already.
                            self._backward(micro_batch, self._policy.to_device(micro_batch.packed))
                    steps.append(self._optimizer_step(mini_batch))
            return self._make_stats(steps)

    @contextmanager
    def _deferring_failure(self, hook: Hook) -> Iterator[None]:
        """Keep an error of the user's function until the optimizer step, since only some ranks may have seen it."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if not self._hook_failure:
                log.error("%s failed:\n%s", hook.key, format_user_traceback(error))
                cause = f"your {hook.key.rpartition('.')[2]} failed ({describe_user_error(error)})"
                self._hook_failure = Fault(f"{cause}; fix {hook.key}, and run the same command again", hook.key)

    def _has_signal(self, group: Group) -> bool:
        return any(has_signal(response, self.params[response], self._alpha) for response in group.responses)

    def _unmasked_responses(self, group: Group) -> tuple[Response, ...]:
        if not self._algorithm.mask_truncated:
            return group.responses
        return tuple(response for response in group.responses if not response.completion.truncated)

    def _tokens_per_round(self, ranks: range) -> int:
        return len(ranks) * self._policy.plan.micro_batch_tokens

    def _ready_mini_batch(self, ranks: range) -> _MiniBatch | None:
        """Return the first mini-batch that has enough groups waiting for a round on these ranks."""
        enough = max(len(ranks), _EARLY_ROUND_SHARE * self._algorithm.problems / self._algorithm.mini_batches)
        for mini_batch in self._mini_batches if ranks else ():
            waiting = mini_batch.waiting
            if len(waiting) >= enough or sum(map(_token_count, waiting)) >= self._tokens_per_round(ranks):
                return mini_batch
        return None

    def _balance(self, groups: Sequence[Group], ranks: range) -> list[Round]:
        policy = self._policy
        in_order = sorted(groups, key=lambda group: group.index)
        return balance_micro_batches(in_order, len(ranks), policy.plan.micro_batch_tokens, policy.model_info.pair_cost)

    def _run_micro_batches(self, mini_batch: _MiniBatch, rounds: Sequence[Round], ranks: range) -> None:
        """Run this rank's new micro-batches, while the weights are still those that sampled.

        Each gets the reference's log-probs. Those of the first mini-batch then run their backward pass, unless the
        advantages need the whole batch. Those of later mini-batches get their old log-probs, and wait for `finish`.
        """
        policy = self._policy
        is_first = mini_batch.index == 0
        runs_reference = policy.has_reference and self._algorithm.kl_coef > 0
        passes = runs_reference + (not is_first) + self._algorithm.epochs * policy.settings.passes_to_train
        skipped_flops = 2 * policy.model_info.head_weights * self._algorithm.skipped_head_passes(policy.settings)
        for groups, packed in micro_batches_for_rank(rounds, policy.world.rank, ranks):
            batch = policy.to_device(packed)
            micro_batch = _MicroBatch(packed, not groups, self._reference_logprobs(packed, batch))
            mini_batch.micro_batches.append(micro_batch)
            self._flops += passes * forward_flops(groups, policy.model_info)
            self._flops -= skipped_flops * sum(len(response) for group in groups for response in group.responses)
            if not is_first:  # The first mini-batch gets its old log-probs from its own forward pass.
                with self._trace.span("old log-probs"):
                    micro_batch.old_logprobs = policy.logprobs(batch)
            if is_first and not self._needs_whole_batch:
                self._backward(micro_batch, batch)

    def _reference_logprobs(self, packed: PackedBatch, batch: DeviceBatch) -> Tensor | None:
        """Return the reference model's log-probs for the KL term, or None if this step has no such term."""
        if not self._algorithm.kl_coef:
            return None
        if self._policy.has_reference:
            with self._trace.span("reference"):
                return self._policy.logprobs(batch, of_reference=True)
        # The scorer holds the reference, and has computed them. A filler has none, but it also has no weight.
        given = [r.completion.logprobs if r.ref_logprobs is None else r.ref_logprobs for r in packed.responses]
        return upload(np.concatenate(given), self._policy.world.compute.device)

    def _backward(self, micro_batch: _MicroBatch, batch: DeviceBatch) -> None:
        """Add one micro-batch's gradient to the policy's, and its tokens to the metrics."""
        algorithm = self._algorithm
        compute = self._policy.world.compute
        responses = micro_batch.packed.responses
        is_filler = micro_batch.is_filler

        def per_token(values: Sequence[float]) -> Tensor:
            return upload(micro_batch.packed.per_token(values), compute.device)

        with self._trace.span("forward and backward"):
            params = dict.fromkeys(responses, AdvantageParams(0, 0, 0)) if is_filler else self.params
            advantages = token_advantages(responses, params, self._alpha, compute.device, compute.kernels)
            sampler_logprobs = upload(np.concatenate([r.completion.logprobs for r in responses]), compute.device)
            lengths = [len(response) for response in responses]
            weights = per_token([0 if is_filler else self._loss_weights[response] for response in responses])
            loss = policy_head(
                self._policy,
                algorithm,
                self._hooks.loss,
                advantages,
                lengths,
                partial(self._deferring_failure, self._hooks.loss),
                policy_weights=per_token([response.weight for response in responses]),
                loss_weights=weights / per_token(lengths) if algorithm.loss_mean == "sequence" else weights,
                old_logprobs=micro_batch.old_logprobs,
                ref_logprobs=micro_batch.ref_logprobs,
                sampler_logprobs=sampler_logprobs if algorithm.importance_cap else None,
                seed=derive_seed(self._seed, "vocabulary", self._policy.world.rank, next(self._backward_numbers)),
            )
            result = self._policy.backward(batch, loss)
        micro_batch.backward_passes += 1
        if micro_batch.old_logprobs is None:
            micro_batch.old_logprobs = result.logprobs
        if not is_filler:
            self._loss += result.loss
            gap = micro_batch.old_logprobs - sampler_logprobs
            truncated = (gap > math.log(algorithm.importance_cap or math.inf)).float()
            values = (gap.abs(), result.entropy, result.kl, result.clipped, advantages.abs(), truncated)
            self._token_sums += (torch.stack(values) * weights).sum(1)  # They are in the order of _TOKEN_MEANS.

    def _optimizer_step(self, mini_batch: _MiniBatch) -> tuple[float, float]:
        """Apply the accumulated gradient as a mean over the mini-batch, and return the loss and the gradient norm."""
        world = self._policy.world
        if self._hooks.advantage or self._hooks.loss:
            for failure in filter(None, world.gather(self._hook_failure)):
                raise StepFailed(failure)
        responses = [response for group in mini_batch.groups for response in self._unmasked_responses(group)]
        counts = {
            "token": sum(map(len, responses)),
            "sequence": len(responses),
            "constant": len(responses) * self._policy.settings.max_response_tokens,  # This is Dr. GRPO's.
        }
        count = max(1, counts[self._algorithm.loss_mean])
        with self._trace.span("optimizer"):
            norm = self._policy.step(count)
        if not math.isfinite(norm) and world.rank == 0:
            warn("the gradient is not finite, so this optimizer step is skipped")
        loss = world.sum(self._loss).item() / count
        self._loss.zero_()
        return loss, norm

    def _make_stats(self, steps: list[tuple[float, float]]) -> UpdateStats:
        """Combine all ranks' token sums with the loss and the gradient norm of each optimizer step."""
        world = self._policy.world
        sums = dict(zip(_TOKEN_MEANS, (world.sum(self._token_sums) / self._algorithm.epochs).tolist(), strict=True))
        # A group that was trained by chance stands for 1/share groups. Those left out have no advantage, so that mean
        # is exact over the whole batch; the others are weighted means of the tokens that were measured.
        weighted = sum(weight * len(response) for response, weight in self._loss_weights.items())
        in_batch = sum(len(response) for group in self.groups for response in self._unmasked_responses(group))
        means = {key: total / max(1, in_batch if key == "advantage_abs" else weighted) for key, total in sums.items()}
        losses, norms = zip(*steps or [(0.0, 0.0)], strict=True)
        skipped = sum(not math.isfinite(norm) for norm in norms)
        if self._algorithm.reference_share < 1 and not self._algorithm.kl_coef:
            means["kl"] = math.nan  # It was not measured in this step.
        return UpdateStats(
            loss=fmean(losses),
            grad_norm=fmean(norms),
            **means,
            tokens=sum(map(len, self._loss_weights)),
            optimizer_steps=len(steps) - skipped,
            skipped_steps=skipped,
            flops=sum(world.gather(self._flops)),
            lr=self._policy.lr,
            no_signal=fmean(not self._has_signal(group) for group in self.groups) if self.groups else None,
        )

"""One batch's optimizer steps, fed with groups in whatever order they arrive.

Every rank is given the same groups and balances them alike, so each shard group runs the same rounds of collectives.
The result does not depend on arrival or packing, up to rounding, because
  - gradients are sums over tokens, divided by the mini-batch's count only at the optimizer step;
  - a group's mini-batch follows from its index;
  - no weight changes until every group has arrived and has its old log-probs.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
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
from tango_fast.algorithm.schedule import seeded_chance
from tango_fast.config.schema import AlgorithmConfig
from tango_fast.errors import Fault, StepFailed, log
from tango_fast.model.packing import PackedBatch
from tango_fast.records import AdvantageParams, Group, Response, UpdateStats
from tango_fast.runtime.devices import upload
from tango_fast.runtime.redaction import describe_user_error, user_traceback
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.losses import Functions, policy_head
from tango_fast.trainer.micro_batches import Round, balance_micro_batches, forward_flops, micro_batches_for_rank
from tango_fast.trainer.policy import DeviceBatch, Policy

# A round starts early once this share of a mini-batch waits; smaller ones would be mostly communication.
_STREAM_SHARE = 0.25
_BALANCED_ROUNDS = 8  # such a round is picked from this many rounds' worth, since the device idles while we balance
_TOKEN_MEANS = ("logprob_gap", "entropy", "kl", "clip_fraction", "advantage_abs", "importance_truncated")


def _tokens(group: Group) -> int:
    return len(group.prompt) + sum(map(len, group.responses))


@dataclass(eq=False)
class _MicroBatch:
    packed: PackedBatch
    real: bool  # False for a filler
    ref: Tensor | None = None
    old: Tensor | None = None


class Update:
    def __init__(
        self,
        policy: Policy,
        algorithm: AlgorithmConfig,
        alpha: float,
        trace: Trace,
        seed: int = 0,
        functions: Functions | None = None,
    ) -> None:
        self._policy = policy
        self._algorithm = algorithm
        self._alpha = alpha
        self._trace = trace
        self._seed = seed
        self._functions = functions or {}
        self._everyone = range(policy.world.size)
        self._streams = not needs_whole_batch(algorithm.estimator)
        # By mini-batch, which is called a part here.
        parts = range(algorithm.mini_batches)
        self._groups: list[list[Group]] = [[] for _ in parts]
        self._waiting: list[list[Group]] = [[] for _ in parts]
        self._batches: list[list[_MicroBatch]] = [[] for _ in parts]
        self.credit: dict[Response, AdvantageParams] = {}
        self._loss_weights: dict[Response, float] = {}  # of the responses that are trained on
        self._flops = 0.0
        self._failure: Fault | None = None  # of a user's function, on this rank
        self._loss = torch.zeros((), dtype=torch.float64, device=policy.world.compute.device)
        self._sums = self._loss.new_zeros(len(_TOKEN_MEANS))

    def add(self, groups: Sequence[Group]) -> None:
        if "algorithm.advantage" in self._functions:
            with self._noting_failure("advantage"):
                groups = [
                    with_custom_advantages(group, self._functions["algorithm.advantage"], self._alpha)
                    for group in groups
                ]
        if self._streams:
            self.credit |= advantage_params(groups, self._algorithm.estimator, self._algorithm.divide_by_std)
        for group in groups:
            part = group.index * self._algorithm.mini_batches // self._algorithm.problems
            self._groups[part].append(group)  # a group that is left out still counts in the mean
            share = self._share_trained(group)
            responses = self._unmasked(group)
            if responses and seeded_chance(share, self._seed, group.index):
                self._waiting[part].append(replace(group, responses=responses))
                self._loss_weights |= dict.fromkeys(responses, 1 / share)

    def has_round(self, ranks: range) -> bool:
        """Whether enough groups wait for `work_ahead` to do something on these ranks."""
        return self._ready_part(ranks) is not None

    def work_ahead(self, ranks: range | None = None) -> None:
        """One round on these ranks, by default all. They must be whole shard groups, but every rank must call it."""
        ranks = self._everyone if ranks is None else ranks
        part = self._ready_part(ranks)
        if part is None:
            return
        waiting = self._waiting[part]
        tokens_so_far = list(accumulate(map(_tokens, waiting)))
        count = 1 + bisect_left(tokens_so_far, _BALANCED_ROUNDS * self._round_tokens(ranks))
        first, *later = self._balance(waiting[:count], ranks)
        waiting[:count] = [group for round_ in later for batch in round_ for group in batch]
        with self._trace.span("update"):
            self._first_passes(part, [first], ranks)

    @contextmanager
    def _noting_failure(self, key: str) -> Iterator[None]:
        """Only some ranks may see a user's function fail, so all go on until they meet before the optimizer."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if not self._failure:
                log.error("algorithm.%s failed:\n%s", key, user_traceback(error))
                remedy = f"fix algorithm.{key}, and run the same command again"
                self._failure = Fault(f"your {key} failed ({describe_user_error(error)}); {remedy}", f"algorithm.{key}")

    def _share_trained(self, group: Group) -> float:
        share = self._algorithm.zero_advantage_share
        return 1.0 if share == 1 or self._has_signal(group) else share

    def _has_signal(self, group: Group) -> bool:
        return any(has_signal(response, self.credit[response], self._alpha) for response in group.responses)

    def _unmasked(self, group: Group) -> tuple[Response, ...]:
        if not self._algorithm.mask_truncated:
            return group.responses
        return tuple(response for response in group.responses if not response.completion.truncated)

    @property
    def groups(self) -> list[Group]:
        return sorted((group for part in self._groups for group in part), key=lambda group: group.index)

    def _round_tokens(self, ranks: range) -> int:
        return len(ranks) * self._policy.plan.micro_batch_tokens

    def _ready_part(self, ranks: range) -> int | None:
        if not ranks:
            return None
        enough = max(len(ranks), _STREAM_SHARE * self._algorithm.problems / self._algorithm.mini_batches)
        for part, groups in enumerate(self._waiting):
            if len(groups) >= enough or sum(map(_tokens, groups)) >= self._round_tokens(ranks):
                return part
        return None

    def finish(self) -> UpdateStats:
        """Call when every group has been added."""
        with self._trace.span("update"):
            return self._summary(self._optimizer_steps())

    def _optimizer_steps(self) -> list[tuple[float, float]]:
        """The loss and the gradient norm of each."""
        if not self._streams:
            self.credit = advantage_params(self.groups, self._algorithm.estimator)
            self._streams = True  # the remaining rounds need not be visited twice
            for batch in self._batches[0]:
                self._backward(batch, self._policy.stage(batch.packed))
        for part, groups in enumerate(self._waiting):
            self._first_passes(part, self._balance(groups, self._everyone), self._everyone)
            if self._groups[part] and not self._batches[part]:  # the optimizer needs a gradient, if only of 0
                self._first_passes(part, [[[] for _ in self._everyone]], self._everyone)
        steps = []
        for epoch in range(self._algorithm.epochs):
            for part, batches in enumerate(self._batches):
                if epoch or part:  # the very first has had its backward passes
                    for batch in batches:
                        self._backward(batch, self._policy.stage(batch.packed))
                if batches:
                    steps.append(self._step(part))
        return steps

    def _balance(self, groups: Sequence[Group], ranks: range) -> list[Round]:
        in_order = sorted(groups, key=lambda group: group.index)
        return balance_micro_batches(
            in_order, len(ranks), self._policy.plan.micro_batch_tokens, self._policy.model_info.pair_cost
        )

    def _first_passes(self, part: int, rounds: Sequence[Round], ranks: range) -> None:
        for mine, packed in micro_batches_for_rank(rounds, self._policy.world.rank, ranks):
            self._first_pass(part, mine, packed)

    def _first_pass(self, part: int, mine: Sequence[Group], packed: PackedBatch) -> None:
        """All that can be done with the weights that sampled."""
        policy = self._policy
        batch = _MicroBatch(packed, real=bool(mine))
        self._batches[part].append(batch)
        staged = policy.stage(batch.packed)
        referenced = policy.has_reference and self._algorithm.kl_coef > 0
        passes = referenced + (part > 0) + self._algorithm.epochs * policy.settings.passes_to_train
        self._flops += passes * forward_flops(mine, policy.model_info)
        if referenced:
            with self._trace.span("reference"):
                batch.ref = policy.logprobs(staged, of_reference=True)
        elif self._algorithm.kl_coef:  # the scorer holds the reference; a filler has none, and no weight
            given = [r.completion.logprobs if r.ref_logprobs is None else r.ref_logprobs for r in packed.responses]
            batch.ref = upload(np.concatenate(given), policy.world.compute.device)
        if part:
            with self._trace.span("old log-probs"):
                batch.old = policy.logprobs(staged)
        elif self._streams:  # the first optimizer step's own forward pass gives its old log-probs
            self._backward(batch, staged)

    def _backward(self, batch: _MicroBatch, staged: DeviceBatch) -> None:
        algorithm = self._algorithm
        compute = self._policy.world.compute
        responses = batch.packed.responses

        def per_token(values: Sequence[float]) -> Tensor:
            return upload(batch.packed.per_token(values), compute.device)

        with self._trace.span("forward and backward"):
            credit = self.credit if batch.real else dict.fromkeys(responses, AdvantageParams(0, 0, 0))
            advantages = token_advantages(responses, credit, self._alpha, compute.device, compute.kernels)
            sampler = upload(np.concatenate([r.completion.logprobs for r in responses]), compute.device)
            lengths = [len(response) for response in responses]
            weights = per_token([self._loss_weights[response] if batch.real else 0 for response in responses])
            loss = policy_head(
                self._policy,
                algorithm,
                self._functions.get("algorithm.loss"),
                advantages,
                lengths,
                partial(self._noting_failure, "loss"),
                policy_weights=per_token([response.weight for response in responses]),
                loss_weights=weights / per_token(lengths) if algorithm.loss_mean == "sequence" else weights,
                old_logprobs=batch.old,
                ref_logprobs=batch.ref,
                sampler_logprobs=sampler if algorithm.importance_cap else None,
            )
            result = self._policy.backward(staged, loss)
        if batch.old is None:
            batch.old = result.logprobs
        if batch.real:
            self._loss += result.loss
            gap = batch.old - sampler
            truncated = (gap > math.log(algorithm.importance_cap or math.inf)).float()
            figures = (gap.abs(), result.entropy, result.kl, result.clipped, advantages.abs(), truncated)
            self._sums += (torch.stack(figures) * weights).sum(1)  # in the order of _TOKEN_MEANS

    def _step(self, part: int) -> tuple[float, float]:
        if self._functions:
            for failure in self._policy.world.gather(self._failure):
                if failure:
                    raise StepFailed(failure)
        responses = [response for group in self._groups[part] for response in self._unmasked(group)]
        counts = {
            "token": sum(map(len, responses)),
            "sequence": len(responses),
            "constant": len(responses) * self._policy.settings.max_response_tokens,  # Dr. GRPO's
        }
        count = max(1, counts[self._algorithm.loss_mean])
        with self._trace.span("optimizer"):
            norm = self._policy.step(count)
        if not math.isfinite(norm) and self._policy.world.rank == 0:
            log.warning("the gradient is not finite, so this optimizer step is skipped")
        loss = self._policy.world.sum(self._loss).item() / count
        self._loss.zero_()
        return loss, norm

    def _summary(self, steps: list[tuple[float, float]]) -> UpdateStats:
        world = self._policy.world
        tokens = sum(map(len, self._loss_weights))
        sums = dict(zip(_TOKEN_MEANS, (world.sum(self._sums) / self._algorithm.epochs).tolist(), strict=True))
        # A group that was trained by chance stands for 1/share groups. Those left out have no advantage, so that mean
        # is exact over the whole batch; the others are weighted means of the tokens that were measured.
        weighted = sum(weight * len(response) for response, weight in self._loss_weights.items())
        in_batch = sum(len(response) for group in self.groups for response in self._unmasked(group))
        figures = {key: total / max(1, in_batch if key == "advantage_abs" else weighted) for key, total in sums.items()}
        losses, norms = zip(*steps or [(0.0, 0.0)], strict=True)
        skipped = sum(not math.isfinite(norm) for norm in norms)
        if self._algorithm.reference_share < 1 and not self._algorithm.kl_coef:
            figures["kl"] = math.nan  # it was not measured
        return UpdateStats(
            loss=fmean(losses),
            grad_norm=fmean(norms),
            **figures,
            tokens=tokens,
            optimizer_steps=len(steps) - skipped,
            skipped_steps=skipped,
            flops=sum(world.gather(self._flops)),
            lr=self._policy.lr,
            no_signal=fmean(not self._has_signal(group) for group in self.groups) if self.groups else None,
        )

"""The pessimistic prediction, which times a chosen plan again under worse assumptions than the planner's.

It never affects which plan is chosen. docs/reproduce.md lists these assumptions beside the hours.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from tango_fast.config.schema import Config, Role
from tango_fast.model.info import ModelInfo
from tango_fast.planning.choose import PlanEstimate
from tango_fast.planning.hardware import Hardware
from tango_fast.planning.lengths import expected_lengths
from tango_fast.planning.timing import ASSUMED_GBIT

_SPEED_SHARE = 0.8  # Matmuls, a GPU's memory, the links between GPUs and the network reach this share of their rates.
_LENGTH_FACTOR = 1.25  # The mean response is this many times as long, up to its limit.
ASSUMPTIONS = (
    f"GPUs and links reach {_SPEED_SHARE:.0%} of their predicted speed, responses are {_LENGTH_FACTOR - 1:.0%} longer, "
    "speculative decoding gains nothing, and no group is skipped for lack of a signal"
)


def predict_pessimistic(
    config: Config,
    model_infos: Mapping[Role, ModelInfo],
    chosen: PlanEstimate,
    planner: Callable[[Config, Mapping[Role, ModelInfo], Hardware], PlanEstimate],
) -> PlanEstimate:
    """Return the estimate of the `chosen` plan under the pessimistic assumptions. `planner` is what chose it.

    The plan's settings are kept, because a run chooses them before it can know that the assumptions were wrong.
    """
    overrides = chosen.plan.settings | {"engine.speculation": False, "algorithm.zero_advantage_share": 1.0}
    overrides["memory.network_gbit"] = _SPEED_SHARE * (config.memory.network_gbit or ASSUMED_GBIT)
    for role in config.sampled_roles:
        lengths = expected_lengths(config, role)
        overrides[f"{role}.mean_response_tokens"] = min(lengths.limit, math.ceil(_LENGTH_FACTOR * lengths.response))
    card = chosen.hardware.card
    slower = card._replace(
        terabytes=_SPEED_SHARE * card.terabytes, tflops=_SPEED_SHARE * card.tflops, link=_SPEED_SHARE * card.link
    )
    return planner(config.with_overrides(overrides), model_infos, replace(chosen.hardware, card=slower))

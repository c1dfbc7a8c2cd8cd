"""The built-in advantages, losses and values of algorithm.name, with all that is known of each.

A row names its function in text, so that the settings can be read without importing torch.
"""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Method:
    """A row of LOSSES. A row of ADVANTAGES has these fields too."""

    function: str
    """As module:name. A loss is given `logprobs, old_logprobs, advantages, mask`. An advantage is
    given the `Batch`, and returns [groups, samples] or [groups, samples, turns]."""
    settings: tuple[str, ...] = ()
    """The keys of [algorithm] that the function is given by name. It can also ask for `steps`."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """What other settings come to with it, if they are left at auto."""
    reads_sampler: bool = False
    """Whether a loss is given the sampler's log-probabilities, and no importance weight."""


@dataclass(frozen=True, slots=True)
class Advantage(Method):
    reads: Literal["reward", "named_rewards", "correct"] = "reward"
    """What it needs of a rollout. A penalty can act only on the reward."""
    baseline: Literal["group", "critic", "unknown"] = "group"
    """What a rollout is compared with. A critic takes the place of the function."""


@dataclass(frozen=True, slots=True)
class Preset:
    """A value of algorithm.name."""

    defaults: dict[str, Any]
    needs_reward: bool = True
    hints: bool = True
    """Whether a teacher, if there is one, may read a demonstration or feedback."""
    shares_weight: bool = False
    """Whether the teacher's loss has the weight that the policy gradient leaves of 1."""


ADVANTAGES = {
    "grpo": Advantage("ramet.learner.advantages:grpo", ("credit", "epsilon")),
    "dr_grpo": Advantage("ramet.learner.advantages:dr_grpo", ("credit",)),
    "rloo": Advantage("ramet.learner.advantages:rloo", ("credit",)),
    "gdpo": Advantage(
        "ramet.learner.advantages:gdpo",
        ("epsilon", "gate", "hard_reward", "gate_threshold", "gate_quantile"),
        {"gate": "fixed"},
        reads="named_rewards",
    ),
    "maxrl": Advantage("ramet.learner.advantages:maxrl", reads="correct"),
    "passk": Advantage(
        "ramet.learner.advantages:passk", ("k", "final_k", "steps"), reads="correct"
    ),
    "gae": Advantage(
        "", ("credit", "epsilon"), {"credit": "turn", "kl_in": "reward"}, baseline="critic"
    ),
}
LOSSES = {
    "clipped": Method("ramet.algorithms.losses:clipped_loss", ("clip_low", "clip_high")),
    "gspo": Method(
        "ramet.algorithms.losses:gspo_loss",
        ("clip_low", "clip_high"),
        {"average": "sequences", "clip_low": 3e-4, "clip_high": 4e-4},
    ),
    "sequence": Method(
        "ramet.algorithms.losses:gspo_loss", ("clip_low", "clip_high"), {"average": "sequences"}
    ),
    "cispo": Method("ramet.algorithms.losses:cispo_loss", ("clip_high",), {"clip_high": 4.0}),
    "dppo": Method(
        "ramet.algorithms.losses:dppo_loss", ("clip_low", "clip_high"), reads_sampler=True
    ),
    "reinforce": Method("ramet.algorithms.losses:reinforce_loss"),
}
USERS_FUNCTION = Advantage("", baseline="unknown")
"""The row of an advantage or a loss that is given as file.py:name."""
PRESETS = {
    "grpo": Preset({}),
    "ppo": Preset({"advantage": "gae"}),
    "gdpo": Preset({"advantage": "gdpo"}),
    "sdpo": Preset({"policy_weight": 0.0}, shares_weight=True),
    "rloo": Preset({"advantage": "rloo"}),
    "dr_grpo": Preset({"advantage": "dr_grpo", "average": "constant"}),
    "dapo": Preset({"clip_high": 0.28, "resample": 3, "overlong": 0.2}),
    "gspo": Preset({"loss": "gspo"}),
    "cispo": Preset({"loss": "cispo"}),
    "dppo": Preset({"loss": "dppo"}),
    "maxrl": Preset({"advantage": "maxrl"}),
    "passk": Preset({"advantage": "passk"}),
    "sft": Preset({"policy_weight": 0.0, "supervised": True}, needs_reward=False),
    "distill": Preset(
        {"policy_weight": 0.0, "distill_weight": 1.0}, needs_reward=False, hints=False
    ),
}

"""The settings that say where a run computes, and where else its metrics go."""

from typing import Annotated, Literal

from ramet.config.fields import Count, OneOrMore, Section, Whole


class ClusterConfig(Section):
    """How a run is spread over processes and GPUs."""

    workers: Count = 1
    """Learner ranks, among which FSDP2 splits the models: one for each GPU. Under torchrun, 1 means
    as many as it started."""
    mode: Literal["sync", "async"] = "sync"
    """sync: the ranks generate, and then train. async: Ray actors generate while they train."""
    rollout_workers: Count = 1
    """async: how many actors generate, each on a GPU of its own if the learner has one."""
    staleness: Whole = 1
    """async: the most steps by which the weights that generate may be behind the learner's."""
    address: str = ""
    """async: a Ray cluster to join, as HOST:PORT or auto. None given: a private one."""


class LogConfig(Section):
    """Where metrics and sample responses go, beside the run folder."""

    to: Annotated[list[Literal["wandb", "tensorboard"]], OneOrMore] = []
    """wandb, tensorboard or both. Each needs the extra of that name."""
    project: str = "ramet"
    """The W&B project."""
    entity: str = ""
    """The W&B user or team. None given: the account's default."""
    mode: Literal["auto", "online", "offline"] = "auto"
    """offline keeps W&B's data in the run folder, and needs no login. auto: what WANDB_MODE
    says, or else online."""

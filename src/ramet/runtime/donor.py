"""`warmstart.reuse`: a warm start that another run has computed."""

from pathlib import Path

from ramet.config import Config
from ramet.errors import UsageError
from ramet.learner.checkpoint import Checkpoints, Position
from ramet.records import DEFAULT_FAMILY
from ramet.report.folder import RunFolder
from ramet.report.provenance import differences
from ramet.runtime.plan import Plan
from ramet.settings import flatten, load_config

_RL_SECTIONS = ("algorithm", "critic", "teacher", "prompting", "curriculum", "log")
_RL_SETTINGS = (
    *(f"optim.{key}" for key in ("lr", "warmup", "schedule", "minibatches", "epochs")),
    *(
        f"rollout.{key}"
        for key in ("prompts", "samples", "temperature", "top_p", "top_k", "truncated")
    ),
    *(f"cluster.{key}" for key in ("mode", "rollout_workers", "staleness", "address")),
    *("checkpoint.best", "checkpoint.best_by", "warmstart.reuse", "epochs", "out"),
)


def warm_config(config: Config) -> Config:
    """The run of 0 steps that ends where this one's RL begins."""
    families = config.prompting.families
    if not config.eval.families:  # The warm start and its evaluation then read only the default.
        families = {name: line for name, line in families.items() if name == DEFAULT_FAMILY}
    read_early = {"prompting.families": families, "curriculum.category": config.curriculum.category}
    values = {
        key: value
        for key, value in flatten(config.model_dump()).items()
        if key not in _RL_SETTINGS and key.partition(".")[0] not in _RL_SECTIONS
    }
    return load_config(None, values | read_early | {"steps": 0, "checkpoint.keep": 1})


def checked_donor(plan: Plan) -> RunFolder | None:
    if not plan.config.warmstart.reuse:
        return None
    folder = RunFolder(Path(plan.config.warmstart.reuse))
    info = folder.info()
    if not (info and info["finished"]) or Checkpoints(folder.checkpoints, 1).newest() != Position(
        True, 0
    ):
        raise UsageError(
            f"warmstart.reuse is {folder.path}, which is not a finished run of 0 steps with its "
            "checkpoint. Make one with these settings and --steps 0."
        )
    theirs, ours = warm_config(folder.config()), warm_config(plan.config)
    if changes := differences(theirs, info["hashes"], ours, plan.hashes):
        raise UsageError(
            f"{folder.path} has another warm start than this run would: {'; '.join(changes)}. "
            "Leave out warmstart.reuse."
        )
    return folder

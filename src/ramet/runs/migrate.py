"""All that runs of earlier releases need, to open and to resume as they began.

Their config.toml is read like any other, so `config.load.flatten` knows its three former spellings.
"""

import logging
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ramet.config import Config
from ramet.config.load import FIELDS, flatten, load_config
from ramet.data.keys import History, plain_text
from ramet.data.mix import load_mix
from ramet.errors import UsageError
from ramet.metrics.console import quietly
from ramet.rewards.referee import Evidence
from ramet.rollout.mix import open_tasks
from ramet.runs.atomic import MODEL_WEIGHTS, claim
from ramet.tasks.base import Task
from ramet.tasks.prompts import build_messages
from ramet.tasks.registry import GRADED
from ramet.types import ONLY_TASK, Problem, reward_names

if TYPE_CHECKING:
    from ramet.runs.folder import RunFolder

log = logging.getLogger(__name__)

FORMER_HASHES = "former_hashes"
"""In run.json, this marks a run that began in format 1 or 2, and holds the hashes that it had."""
FORMER_DEFAULTS: dict[str, Any] = {
    "task.threshold": 0.5,
    "task.strict": False,
    "task.hidden": ["image", "images"],
    "rollout.truncated": "grade",
    "checkpoint.best_by": "pass@1",
    "optim.lr": 1e-6,
    "warmstart.lr": 1e-5,
    "teacher.max_dissent": 1.0,
    "algorithm.entropy_rate": 0.005,
    "curriculum.temperature": 1.0,
    "curriculum.floor": 0.02,
    "curriculum.shares": "equal",
}
FORMER_AUTOS = ("algorithm.hard_reward", "algorithm.policy_weight")
"""The settings for which auto now means something else. run.json says what it came to."""
TRL_TASK = "<python>:PromptColumn"
IGNORED_UNDER_TRL = ("lora.dropout", "rollout.importance", "rollout.importance_bounds")
"""ramet.trl now sets these from arguments that it used to ignore."""


def upgrade_info(info: dict[str, Any]) -> dict[str, Any]:
    if info["resolved"].get("kernels") == "cpp":
        info = {**info, "resolved": {**info["resolved"], "kernels": "auto"}}
    if info["format"] > 2:
        return info
    resolved = {"rollout.compile": False, **info["resolved"]}
    return {**info, "resolved": resolved, FORMER_HASHES: info["hashes"]}


def as_begun(config: Config, run: "RunFolder | None") -> Config:
    """The settings, with those that are left at their defaults as they were when that run began."""
    info = (run and run.info()) or {"resolved": {}}
    was_by_episode = info["resolved"].get("algorithm.credit", "episode") == "episode"
    is_ppo = info["resolved"].get("algorithm.advantage") == "gae"
    if is_ppo and was_by_episode and config.task.environment and config.algorithm.credit == "auto":
        config = load_config(config, {"algorithm.credit": "episode"})
    had_no_router_loss = info["resolved"] and not info["resolved"].get("algorithm.router_loss")
    is_left_to_model = config.task.name == TRL_TASK and config.algorithm.router_loss == "auto"
    if had_no_router_loss and is_left_to_model:  # router_aux_loss_coef=0.0 used to set nothing.
        config = load_config(config, {"algorithm.router_loss": 0.0})
    began_with = info.get("settings", {}).get("lora", {}).get("quantize_experts", False)
    is_open = config.lora.quantize == "nf4" and config.lora.quantize_experts == "auto"
    if info["resolved"] and is_open and not began_with:
        config = load_config(config, {"lora.quantize_experts": False})
    if run is None or FORMER_HASHES not in info:
        return config
    values, stored = flatten(config.model_dump()), flatten(run.stored_config().model_dump())
    former = FORMER_DEFAULTS | {k: v for k, v in info["resolved"].items() if k in FORMER_AUTOS}
    if config.task.train != "auto" and info["resolved"]["task.name"] in GRADED:
        former["task.name"] = info["resolved"]["task.name"]  # It may have been guessed.
    if run.log.is_file() and b"is read as Windows-1252" in run.log.read_bytes():
        former["task.encoding"] = "cp1252"
    keys = [*former, *FORMER_AUTOS]
    former |= {key: stored[key] for key in keys if stored[key] != FIELDS[key].default}
    kept = {key: value for key, value in former.items() if values[key] == FIELDS[key].default}
    if info["resolved"].get("lora.rank"):  # A recipe's rates are now raised for an adapter.
        rates = {
            key: rate for key, rate in stored.items() if key.endswith(".lr") and rate != "auto"
        }
        kept |= {key: rate for key, rate in rates.items() if values[key] == round(10 * rate, 12)}
    if config.task.name == TRL_TASK:
        kept |= {key: stored[key] for key in IGNORED_UNDER_TRL}
    return load_config(config, kept)


def with_former_defaults(config: Config, begun: Sequence[Config]) -> Config:
    """For an arm that is added to a study of an earlier release, whose runs have `begun`.

    It differs from them in no default, but a method that is new to the study has today's.
    """
    values, former = flatten(config.model_dump()), FORMER_DEFAULTS.copy()
    if config.algorithm.name == "sdpo":
        former["algorithm.policy_weight"] = 0.0
    uses = {
        ("teacher.", "algorithm.policy_weight"): any(c.algorithm.name == "sdpo" for c in begun),
        ("curriculum.",): any(c.curriculum.objective != "off" for c in begun),
        ("algorithm.entropy_rate",): any(c.algorithm.entropy_target for c in begun),
        ("optim.lr", "warmstart.lr"): any(c.lora.rank not in (0, "auto") for c in begun),
    }
    new = tuple(key for keys, is_used in uses.items() if not is_used for key in keys)
    unset = (key for key in former if values[key] == FIELDS[key].default)
    return load_config(config, {key: former[key] for key in unset if not key.startswith(new)})


def as_study_began(history: History, runs: Sequence["RunFolder"]) -> History:
    """A run that is added to a study of an earlier release holds out what its other runs did."""
    hashes = [entry for run in runs for entry in (run.info() or {}).get(FORMER_HASHES, {}).items()]
    return replace(history, former_key=former_key, former_hashes=hashes) if hashes else history


def arms_as_begun(
    arms: Mapping[str, Config], runs: Sequence["RunFolder"], study: Path
) -> dict[str, Config]:
    """In a study from an earlier release, added seeds and arms have that release's defaults too."""
    former = {run.path.parent: run for run in runs if FORMER_HASHES in (run.info() or {})}
    begun = [run.config() for run in former.values()]
    migrated = dict(arms)
    for arm, config in arms.items() if former else ():
        run = former.get(study / arm)
        migrated[arm] = as_begun(config, run) if run else with_former_defaults(config, begun)
    return migrated


def is_former_report(path: Path) -> bool:
    """Tells a page that ramet wrote where there is no record of it, as in an older run's folder."""
    with path.open("rb") as file:
        head = file.read(2000)
    return b"script-src 'nonce-" in head and " · ramet</title>".encode() in head


def claim_stored_models(run: "RunFolder") -> None:
    """An older run's models have no manifests. Their small files may have been edited since."""
    if (run.info() or {}).get("finished") and run.model.is_dir() and not run.model.is_symlink():
        claim(run.model, MODEL_WEIGHTS)
    if (run.best / "best.json").is_file() and not run.best.is_symlink():
        claim(run.best, (*MODEL_WEIGHTS, "best.json"))


def former_key(task: Task, problem: Problem) -> Hashable:
    if task.traits.verbatim:
        return id(problem)
    key = task.key(problem.row) or build_messages(task, problem)[-1]["content"]
    if len(problem.messages) < 3:
        return key
    return key, *(m["content"] for m in problem.messages[:-1] if m["role"] != "system")


def recover_history(run: "RunFolder", inherited: History) -> History:
    """From the run's data if that is as it was, and else from the prompts of its saved steps."""
    config, hashes = run.trained_config(), (run.info() or {})["hashes"].items()
    as_before = History(former_key=former_key, former_hashes=hashes)
    with suppress(UsageError), quietly(), open_tasks(config) as tasks:
        sets, category = config.eval.sets, config.curriculum.category
        data = load_mix(config.task, {ONLY_TASK: tasks}, sets, category, as_before, training=True)
        if as_before.is_former(data.hashes):
            return replace(inherited.after(data.train), held_out=data.held_out)
    if config.warmstart.steps:
        log.warning(
            f"The data of {run.path} has changed or is not here, so the problems of its warm start "
            "are not known, and some may be evaluated on."
        )
    steps = (run.rollouts(f"train-{step}") for step in run.rollout_steps("train"))
    prompts = map(plain_text, {row["prompt"] for rows in steps for row in rows})
    return replace(inherited, trained_prompts="\n".join([inherited.trained_prompts, *prompts]))


def recover_evidence(run: "RunFolder") -> Evidence:
    """The reward that said what is correct is the first that agrees with the saved verdicts."""
    threshold = float(run.trained_config().task.threshold)
    steps = run.rollout_steps("train")
    files = [f"train-{step}" for step in {*steps[:4], *steps[-4:]}] or ["eval-0"]
    rows = [row for file in files for row in run.rollouts(file)]
    rows = [row for row in rows if row["reward"] is not None and not row["timed_out"]]
    names = reward_names(row["rewards"] for row in rows)
    agreeing = (
        name
        for name in names
        if all(((row["rewards"].get(name) or 0) > threshold) == row["correct"] for row in rows)
    )
    return Evidence(names, former_deciding=next(agreeing, None))

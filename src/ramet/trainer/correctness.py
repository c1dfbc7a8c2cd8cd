"""Which of a run's settings need to know what is correct, and an early test that they can."""

import operator
import re
from dataclasses import replace

from ramet.config import Config
from ramet.config.load import task_key
from ramet.config.presets import resolve_algorithm, resolve_teacher
from ramet.config.task import MEAN
from ramet.errors import UsageError
from ramet.metrics.console import quietly
from ramet.rewards.inputs import GradeRequest
from ramet.rewards.referee import Evidence, Referee
from ramet.rollout.mix import TaskSpec
from ramet.runs.folder import RunFolder
from ramet.runs.grading import read_evidence
from ramet.runs.provenance import code_hashes
from ramet.types import Completion, Problem, Trajectory

NO_ANSWER = "I do not know."
GRADING_CODE = ("task.name", "task.reward", "task.environment", "task.tools", "task.agent")


def build_referee(config: Config, task: str, run: RunFolder | None, *, training: bool) -> Referee:
    """It knows what `run` has seen of the task's grader, unless the grader is now another."""
    table, evidence = config.task_configs()[task], Evidence()
    if run and (earlier := run.trained_config().task_configs().get(task)):
        hashes, before = code_hashes(config, GRADING_CODE), (run.info() or {})["hashes"]
        keys = (task_key(task, key) for key in GRADING_CODE)
        functions = ([spec.rpartition(":")[2] for spec in each.reward] for each in (earlier, table))
        is_named_alike = earlier.name == table.name and operator.eq(*functions)
        if is_named_alike and all(hashes.get(key) == before.get(key) for key in keys):
            evidence = read_evidence(run, task)
    referee = Referee(table, evidence)
    if not training or (config.tasks and not config.task_weights().get(task)):
        return referee
    algorithm, best_by = resolve_algorithm(config), config.checkpoint.best_by
    prompting = config.prompting
    scored_by = f"(eval/)?(({task}|{MEAN})/)?(pass|correct|solutions)"
    methods = {
        f"The advantage {algorithm.advantage}": algorithm.advantage_row.reads == "correct",
        "SDPO, unless teacher.demonstration is none,": algorithm.distill_weight
        and resolve_teacher(config).demonstration != "none",
        "The prompt bandit, unless prompting.signal is advantage,": prompting.mode == "adaptive"
        and prompting.signal == "success",
        "The curriculum's objective difficulty": config.curriculum.objective == "difficulty",
        f"checkpoint.best_by {best_by}": config.checkpoint.best and re.match(scored_by, best_by),
    }
    referee.needed_by = next((method for method, is_used in methods.items() if is_used), None)
    if "gate" in algorithm.advantage_row.settings and algorithm.gate != "off":
        referee.gate = config.algorithm.hard_reward
    return referee


def made_up(problem: Problem, text: str, steps: int, *, as_episode: bool = False) -> GradeRequest:
    """A response that no model wrote. With tools, a reward may read it as a message."""
    played = Trajectory.of_reply(text, Completion((0,), (0.0,), 0.0, False))
    messages = ({"role": "assistant", "content": text},) if as_episode else None
    return GradeRequest(problem, replace(played, messages=messages), (0, steps))


def try_grader(config: Config, spec: TaskSpec, problem: Problem, steps: int) -> None:
    """Grades two made-up responses, if the settings depend on what the grader returns."""
    task, grader, referee = spec.kinds[problem.kind], spec.grader, spec.referee
    is_asked = referee.needed_by or referee.gate or task.config.weights
    # Only an episode shows an environment's rewards, and TRL's are named before they are called.
    can_try = problem.graded and not (task.config.has_episodes() or task.traits.verbatim)
    if referee.evidence.names or not (can_try and (is_asked or task.config.correct != "auto")):
        return
    texts = task.solution(problem.row) or str(task.gold(problem.row)), NO_ANSWER
    requests = [[made_up(problem, text, steps)] for text in texts]
    with quietly():  # A failure is reported if it happens on real responses too.
        rollouts = [rollout for [rollout] in grader.grade_all(requests)]
    referee.preview(rollouts, has_all_names=task.traits.built_in and not task.config.reward)
    names = {*referee.evidence.names, *task.config.weights}
    if referee.gate and config.algorithm.gate != "auto" and len(names) == 1 and not config.tasks:
        raise UsageError(
            f"algorithm.gate is {config.algorithm.gate}, which lets one reward gate the others, "
            f"but {names.pop()!r} is the only reward. Set the gate to off, or return several."
        )

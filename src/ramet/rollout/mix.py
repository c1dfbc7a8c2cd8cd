"""A run's tasks, each with what reads, plays and grades it. One task is a mix of one."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ramet.config import Config
from ramet.config.methods import PRESETS
from ramet.config.presets import resolve_algorithm
from ramet.config.task import TaskConfig
from ramet.environments.sessions import Environments
from ramet.errors import UsageError, naming_task, suggestion
from ramet.execution.user_code import user_errors
from ramet.judge.judge import Judge
from ramet.rewards.grader import Grader
from ramet.rewards.referee import Referee
from ramet.rewards.signatures import Signatures
from ramet.tasks.prompts import problem_families
from ramet.tasks.registry import Tasks
from ramet.types import Group, Problem, by_task


@dataclass(slots=True)
class TaskSpec:
    """One task of a run."""

    config: TaskConfig
    kinds: Tasks
    """What words and grades its problems, by `Problem.kind`."""
    environments: Environments
    grader: Grader
    referee: Referee


class Mix(dict[str, TaskSpec]):
    """The tasks by name. Each one's groups go to its own referee."""

    judge: Judge | None = None

    def settle(self, groups: Sequence[Group], *, training: bool = False) -> list[Group]:
        settled = {}
        for name, members in by_task(groups).items():
            with naming_task(name):
                settled[name] = iter(self[name].referee.settle(members, training=training))
        return [next(settled[group.request.problem.task]) for group in groups]

    def families(
        self, problems: Iterable[Problem], wanted: Sequence[str], setting: str
    ) -> list[str]:
        """The prompt families that are wanted, or else all that every problem can be asked in."""
        unlike = {(p.task, p.kind, *(p.variants or ())): p for p in problems}.values()
        first, *others = (problem_families(self[p.task].kinds[p.kind], p) for p in unlike)
        known = [name for name in first if all(name in families for families in others)]
        for name in wanted:
            if name not in (*known, "all"):
                raise UsageError(
                    f"{setting} has {name!r}, which is no prompt family.{suggestion(name, known)} "
                    f"The families are: {', '.join(known)}. Add your own in prompting.families."
                )
        return known if not wanted or "all" in wanted else list(dict.fromkeys(wanted))

    def check_failures(self, groups: Sequence[Group], *, training: bool = False) -> None:
        for name, members in by_task(groups).items():
            with naming_task(name):
                self[name].referee.check_failures(members, training=training)


@contextmanager
def open_tasks(config: Config) -> Iterator[Tasks]:
    """The kinds of problem of [task]."""
    tasks = Tasks(
        config.task,
        config.prompting.families,
        needs_grader=PRESETS[config.algorithm.name].needs_reward,
        imitates=resolve_algorithm(config).supervised,
    )
    with user_errors(config.task.name), closing(tasks):
        if config.task.name != "auto":
            tasks[config.task.name]  # A wrong name is refused before any data is read.
        yield tasks


@contextmanager
def open_judge(config: Config, run: Path | None = None) -> Iterator[Judge | None]:
    """The judge, if a task has one. It keeps its verdicts in the folder of that `run`."""
    if not any(task.is_judged() for task in config.task_configs().values()):
        yield None
        return
    cluster, trusted = config.cluster, config.trust_remote_code
    processes = cluster.rollout_workers if cluster.mode == "async" else cluster.workers
    judge = Judge(config.judge, config.device, trusted=trusted, num_processes=processes)
    if run:
        judge.rulings.keep_in(run)
    with closing(judge):
        yield judge


@contextmanager
def open_task(config: Config, judge: Judge | None, *, tolerant: bool = True) -> Iterator[TaskSpec]:
    """[task] alone. Its processes end with the context."""
    signatures = Signatures(config.eval.signature)
    with open_tasks(config) as kinds, closing(Environments(config.task)) as environments:
        grader = Grader(
            kinds,
            config.rollout.max_tokens,
            signatures,
            tolerant=tolerant,
            device=config.device,
            in_process=environments.is_read_by_rewards,
            judge=judge,
        )
        with closing(grader):
            yield TaskSpec(config.task, kinds, environments, grader, Referee(config.task))


@contextmanager
def open_mix(config: Config, run: Path | None = None) -> Iterator[Mix]:
    with ExitStack() as stack:
        mix = Mix()
        mix.judge = stack.enter_context(open_judge(config, run))
        for name in config.task_configs():
            with naming_task(name):
                mix[name] = stack.enter_context(open_task(config.for_task(name), mix.judge))
        yield mix

"""Builds a `Trainer` from resolved settings, and gives each part its own section of them."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import groupby, islice, product
from pathlib import Path
from typing import Any

from ramet.config.load import code_specs, general_key, stored_values, task_key
from ramet.config.presets import learning_rates, resolve_algorithm, resolved_settings
from ramet.curriculum.base import Sampler, ShuffledSampler
from ramet.curriculum.problem_sampler import ProblemSampler
from ramet.curriculum.task_mix import TaskMix
from ramet.data.splits import category_sizes
from ramet.evaluation.evaluator import Evaluator
from ramet.execution.objects import pack_objects
from ramet.execution.user_code import is_code
from ramet.inference.build import engine_name
from ramet.launch.device import check_devices
from ramet.launch.learner_rank import LearnerRank, WorkerInit
from ramet.launch.local import ModelSetup
from ramet.launch.memory import disk_need, explain_out_of_memory, trains_adapter
from ramet.launch.process import local_rank_count, rank_count, rollout_gpus
from ramet.launch.ranks import share_cores, start_ranks
from ramet.launch.ray import start_actors
from ramet.learner.build import try_plugins
from ramet.learner.optimizer import LRSchedule
from ramet.learner.plugins import Plugin
from ramet.metrics.console import Display
from ramet.models.device import GIGABYTE
from ramet.models.loading import check_same_vocabulary
from ramet.models.lora import adapter_settings
from ramet.rollout.buffer import RolloutBuffer, dead_group_test
from ramet.rollout.quota import Lookahead
from ramet.rollout.worker import FunctionWorker, RolloutWorker
from ramet.runs import provenance
from ramet.runs.folder import RunFolder, run_path
from ramet.runs.migrate import FORMER_HASHES
from ramet.runs.provenance import MODEL_FILES, base_fingerprint, model_fingerprint
from ramet.trainer.correctness import GRADING_CODE
from ramet.trainer.resume import ResumeState
from ramet.trainer.state import TrainerState
from ramet.trainer.trainer import Trainer
from ramet.trainer.validate import ResolvedConfig
from ramet.types import BASE, DEFAULT_FAMILY, MAIN_SET, Group, GroupRequest, Stage, Stream
from ramet.utils.signals import Interrupts

log = logging.getLogger(__name__)

KEPT_INFO = ("starting_model", "branch", FORMER_HASHES)
"""What run.json keeps from the start of a run."""
HIGHEST_LR = {"all": 2e-4, "adapter": 2e-3}


@contextmanager
def build_trainer(
    run: ResumeState, display: Display, interrupts: Interrupts, callbacks: Sequence[object]
) -> Iterator[Trainer]:
    """Loads the model and starts the run's other processes, which end with the context."""
    resolved, folder, config = run.resolved, run.folder, run.resolved.config
    sampler, is_async = build_sampler(resolved), config.cluster.mode == "async"
    setup = prepare_model(resolved, display, run.earlier_choices())
    setup.device_config.memory.enforce()
    warmed = run.source_run or (run.start and run.start.in_rl)
    sft_batches = [] if warmed else build_sft_batches(resolved, setup)
    with explain_out_of_memory(), start_workers(resolved, setup, interrupts, is_async) as rank:
        if run.start is None and (lack := disk_need(config, rank.learner, folder.path).problem()):
            log.warning(lack)
        info = _describe_run(resolved, setup, rank)
        run.check_model(info)
        stored = (run.start and folder.info()) or {
            "starting_model": model_fingerprint(config.model)
        }
        info |= {key: stored[key] for key in KEPT_INFO if key in stored}
        run.create_folder()
        if not rank.seen_by_all(folder.path):
            log.warning(
                f"Some ranks do not see {folder.path}, so they could not resume from its "
                "checkpoints. Put --out on a disk that all the machines share."
            )
        log.info("The run folder is %s.", folder.path)
        buffer = build_buffer(resolved, setup, rank, sampler)
        evaluator = _build_evaluator(resolved, rank.rollouts[Stream.EVAL], display)
        state = TrainerState(rank.learner, buffer, run.checkpoints, run.start, interrupts)
        yield Trainer(run, rank, buffer, sft_batches, evaluator, state, display, info, [*callbacks])


def build_buffer(
    resolved: ResolvedConfig, setup: ModelSetup, rank: LearnerRank, sampler: ProblemSampler
) -> RolloutBuffer:
    config, algorithm = resolved.config, resolve_algorithm(resolved.config)

    def settle(groups: list[Group]) -> list[Group]:
        """A teacher's hints are made last, since they show what has turned out to be correct."""
        return [*map(setup.add_hints, resolved.mix.settle(groups, training=True))]

    imitated = FunctionWorker(setup.demonstrations.for_sft)
    return RolloutBuffer(
        sampler,
        imitated if algorithm.supervised else rank.rollouts[Stream.TRAIN],
        config.rollout.prompts,
        algorithm.resample,
        resolved.steps,
        Lookahead.of(
            config.rollout.prompts,
            config.cluster.staleness,
            is_async=config.cluster.mode == "async",
            is_partial=config.rollout.partial and not algorithm.supervised,
        ),
        dead_group_test(algorithm),
        settle,
    )


def build_sampler(resolved: ResolvedConfig) -> ProblemSampler:
    config, train, families = resolved.config, resolved.data.train, resolved.families
    return ProblemSampler(
        train, families, config.curriculum, config.prompting, config.seed, config.task_weights()
    )


def prepare_model(
    resolved: ResolvedConfig, display: Display, earlier: Mapping[str, Any] | None = None
) -> ModelSetup:
    """Checks the run against the model and the machine, short of loading weights."""
    config, rollout, cluster = resolved.config, resolved.config.rollout, resolved.config.cluster
    if several := rank_count(cluster) > 1 or cluster.mode == "async":
        actors = 0 if cluster.address else rollout_gpus(config)
        check_devices(config.device, local_rank_count(cluster) + actors)
    tokens = resolved.steps * rollout.prompts * rollout.samples * rollout.max_tokens
    local_rank, train = 0 if several else None, resolved.data.train
    setup = ModelSetup(
        config,
        resolved.mix,
        earlier,
        local_rank,
        tokens=tokens,
        problems=train,
        asked=resolved.all_problems(),
    )
    setup.on_tokens = display.count_tokens
    lengths = resolved.data.train, rollout.max_tokens, "rollout.max_tokens", resolved.families
    setup.check_lengths(*lengths)
    if config.eval.every:
        _check_eval_lengths(resolved, setup)
    if setup.teacher_info is not setup.info:
        check_same_vocabulary(setup.info, setup.teacher_info)
        setup.check_lengths(*lengths, setup.teacher_info)
    if resolve_algorithm(config).supervised:
        setup.demonstrations.check(resolved.data.train)
    try_plugins(config)
    advantage = config.algorithm.advantage
    if is_code(advantage) and "correct" in Plugin(advantage, "algorithm.advantage").wants:
        for name in {problem.task for problem in train}:
            resolved.mix[name].referee.needed_by = f"The advantage {advantage}"
    adapter = trains_adapter(config, setup.size)
    highest = HIGHEST_LR["adapter" if adapter else "all"]
    lr = learning_rates(config, adapter=adapter)["optim.lr"]
    LRSchedule.of(config.optim, lr, resolved.steps)  # It checks the schedule's options.
    if setup.size.parameters > 10**7 and highest < lr < 1:
        log.warning(f"optim.lr is {lr:g}. Above {highest:g}, an update can ruin the model.")
    return setup


def build_sft_batches(resolved: ResolvedConfig, setup: ModelSetup) -> list[list[Group]]:
    """The reference solutions of each update of the warm start."""
    config, train = resolved.config, resolved.data.train
    seed, size = f"{config.seed}/{Stream.WARMSTART.value}", config.warmstart.batch
    order: Sampler = ShuffledSampler(len(train), seed)
    if config.tasks:
        order = TaskMix([problem.task for problem in train], config.task_weights(), seed)
    indices = order.draw(config.warmstart.steps * size)
    requests = [GroupRequest(train[i], Stream.WARMSTART, n) for n, i in enumerate(indices)]
    groups = setup.demonstrations.for_sft(requests)
    return [groups[start : start + size] for start in range(0, len(groups), size)]


def start_workers(
    resolved: ResolvedConfig, setup: ModelSetup, interrupts: Interrupts, actors: bool
) -> AbstractContextManager[LearnerRank]:
    """Starts the other ranks and, with `actors`, Ray's. Gives this process's rank."""
    return setup.with_best_engine(lambda: _start_workers(resolved, setup, interrupts, actors))


@contextmanager
def _start_workers(
    resolved: ResolvedConfig, setup: ModelSetup, interrupts: Interrupts, actors: bool
) -> Iterator[LearnerRank]:
    folder = run_path(resolved.config, resolved.task_name).absolute()
    config, cluster = setup.config.model_copy(update={"out": str(folder)}), resolved.config.cluster
    size, private = rank_count(cluster), actors and not cluster.address
    specs = code_specs(config)
    for_ranks = {k: code for k, code in specs.items() if k != "curriculum.sampler" and size > 1}
    for_actors = {
        key: code
        for key, code in specs.items()
        if general_key(key) in (*GRADING_CODE, "eval.signature") and actors
    }
    objects = pack_objects(for_ranks, "the other ranks")
    actors_objects = pack_objects(for_actors, "Ray's workers")
    init = WorkerInit(config, resolved.steps, setup.device_config.choices(), not actors, objects)
    with ExitStack() as stack:
        stack.enter_context(share_cores(size + (rollout_gpus(config) if private else 0)))
        if actors:
            pool = stack.enter_context(start_actors(config, setup, actors_objects))
        engines = stack.enter_context(ExitStack())
        workers = stack.enter_context(start_ranks(size, init, interrupts, engines))
        rank = LearnerRank(setup, init, workers, engines)
        if actors:
            rank.rollouts = pool.rollouts(rank)
        yield rank


@explain_out_of_memory()
def evaluate_model(
    resolved: ResolvedConfig,
    folder: RunFolder | None,
    display: Display,
    name: str,
    checkpoint: Path | None = None,
) -> Stage:
    """Loads the model for generation alone, and evaluates it once."""
    config, sampling = resolved.config, resolved.config.eval_sampling()
    tokens = sum(map(len, resolved.data.sets.values())) * sampling.samples * sampling.max_tokens
    setup = ModelSetup(
        config, resolved.mix, tokens=tokens, training=False, asked=resolved.all_problems()
    )
    setup.on_tokens = display.count_tokens
    _check_eval_lengths(resolved, setup)
    policy = setup.load_for_generation(checkpoint)
    with setup.open_engine(policy) as engine:
        evaluator = _build_evaluator(resolved, setup.build_rollouts(engine)[Stream.EVAL], display)
        file = "base" if name == BASE else "eval-0"
        stage = evaluator(name, policy.weights(), folder, file)
        return evaluator.at_further_temperatures(stage, folder, file)


def _build_evaluator(
    resolved: ResolvedConfig, worker: RolloutWorker, display: Display
) -> Evaluator:
    config, families = resolved.config, resolved.eval_families
    weights = {n: weight for n, weight in config.task_weights().items() if n in resolved.data.sets}
    return Evaluator(worker, resolved.data, families, config.eval, resolved.mix, weights, display)


def _check_eval_lengths(resolved: ResolvedConfig, setup: ModelSetup) -> None:
    config = resolved.config
    setting = "rollout.max_tokens" if config.eval.max_tokens == "auto" else "eval.max_tokens"
    for name, problems in resolved.data.sets.items():
        is_tasks = name in (MAIN_SET, *config.tasks)
        families = [DEFAULT_FAMILY, *(resolved.eval_families if is_tasks else ())]
        setup.check_lengths(problems, config.eval_sampling().max_tokens, setting, families)


def _describe_run(resolved: ResolvedConfig, setup: ModelSetup, rank: LearnerRank) -> dict[str, Any]:
    """The contents of run.json."""
    config, data, fitted = resolved.config, resolved.data, setup.device_config
    policy = rank.learner.policy
    firsts = {name: problems[0] for name, problems in resolved.problems_by_task().items()}
    by_task = {}
    for name, problem in firsts.items():
        by_task[task_key(name, "task.name")] = problem.kind
        by_task[task_key(name, "task.frame")] = setup.renderers[name].chat.frame.name
        by_task[task_key(name, "task.reply_prefix")] = setup.prompt(problem).prefill
    local = rank.local.get(Stream.TRAIN)
    engine = local.engine.name if local else engine_name(policy, setup.config.rollout.engine)
    settings = {
        "steps": resolved.steps,
        **fitted.choices(),
        "rollout.engine": engine,
        "rollout.max_rows": setup.limits.max_rows,
        **by_task,
        "task.name": resolved.task_name,
        "rollout.cache_gb": setup.limits.cache_bytes and setup.limits.cache_bytes / GIGABYTE,
        **resolved_settings(config, adapter=trains_adapter(config, setup.size)),
        **{f"lora.{name}": value for name, value in adapter_settings(policy.model).items()},
        "algorithm.router_loss": setup.config.algorithm.router_loss,
        "vision.tower": setup.config.vision.tower,
        "optim.pack_tokens": setup.limits.pack_tokens,
        "prompting.use": list(resolved.families),
        "eval.k": config.eval.ks(),
        "eval.max_tokens": config.eval_sampling().max_tokens,
    }
    return {
        "versions": provenance.versions(setup.config),
        "hardware": provenance.hardware(fitted.name),
        "hashes": resolved.hashes,
        "fingerprints": _fingerprints(resolved, setup),
        "settings": stored_values(config),
        "resolved": settings,
        "usage": setup.usage([firsts[name] for name in dict.fromkeys(p.task for p in data.train)]),
        "fast_path": policy.fast,
        "graders": resolved.graders,
        "categories": category_sizes(data.train),
        "problems": {"train": len(data.train), "left_out": data.bad_rows}
        | {f"eval/{name}".rstrip("/"): len(members) for name, members in data.sets.items()},
    }


def _fingerprints(resolved: ResolvedConfig, setup: ModelSetup) -> dict[str, str]:
    """Of what a run depends on, beside its settings and data, and a checkpoint does not hold."""
    tasks = groupby(resolved.data.train, lambda problem: problem.task)
    pairs = product([p for _, members in tasks for p in islice(members, 16)], resolved.families)
    prompts = repr([setup.prompt(*pair).token_ids for pair in pairs]).encode()
    is_adapter = trains_adapter(setup.config, setup.size)
    fingerprints = {MODEL_FILES: base_fingerprint(setup.info.name, weights=is_adapter)}
    if setup.teacher_info is not setup.info:
        fingerprints["the teacher's files"] = base_fingerprint(setup.teacher_info.name)
        fingerprints["the teacher's weights"] = model_fingerprint(setup.config.teacher.model)
    fingerprints["the end tokens"] = repr(sorted(setup.end_tokens))
    return fingerprints | {"the rendered prompts": hashlib.sha256(prompts).hexdigest()}

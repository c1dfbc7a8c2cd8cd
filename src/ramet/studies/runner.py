"""Checks all of a study's runs, and then does them, as many at a time as the machine allows."""

import logging
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ramet.config import Config
from ramet.config.load import load_config, to_toml
from ramet.config.presets import is_scheduled
from ramet.errors import UsageError
from ramet.launch.process import rank_count, rollout_gpus
from ramet.metrics.console import Display, quietly
from ramet.runs.atomic import write_atomic
from ramet.runs.folder import RunFolder, check_free, lock_folder, runs_in_study
from ramet.runs.migrate import FORMER_HASHES, as_begun, with_former_defaults
from ramet.runs.provenance import base_fingerprint, check_starting_model, model_fingerprint
from ramet.studies.results import StudyFolder, StudyManifest, write_study_report
from ramet.studies.spec import Job, Study, naming_arm
from ramet.studies.workers import Need, Slot, Workers, plan_slots
from ramet.trainer.resume import OtherRunError, is_finished, open_run
from ramet.trainer.validate import ResolvedConfig, resolve_config, with_absolute_paths
from ramet.types import MAIN_SET, Row
from ramet.utils.signals import Interrupts

if TYPE_CHECKING:
    from ramet.launch.local import ModelSetup

log = logging.getLogger(__name__)

REPORT_SECONDS = 120
"""How often the report is written while the study runs."""


def run_study(study: Study, *, prepare_only: bool = False, jobs: int | None = None) -> list[str]:
    """Returns the runs that failed. `jobs` is how many run at a time, by default all that fit."""
    study = replace(study, out=study.out.absolute())
    folder = StudyFolder(study.out)
    if folder.manifest() is None:
        check_free(study.out)
    with Interrupts().catching() as interrupts, Display().showing() as display:
        study = _with_requirements(study, interrupts, prepare_only=prepare_only)
        study = _as_begun(study)
        warm, runs = study.jobs()
        with display.without_repeats():
            manifest, finished, needs = _checked(study, [*warm, *runs], display)
        for caveat in manifest.caveats:
            log.warning(caveat)
        with lock_folder(study.out, "study"):
            folder.write_manifest(manifest)
            for job in (*warm, *runs):
                write_atomic(job.settings, to_toml(job.config))
            warm, runs = ([job for job in own if job.name not in finished] for own in (warm, runs))
            if prepare_only or not runs:
                return []
            need = _greatest(needs)
            slots = _slots(need, jobs, len(runs))
            try:
                with Workers(slots, interrupts, on_cpu=need.device == "cpu") as workers:
                    return _do(study, warm, runs, workers)
            except BaseException:
                _report_progress(study)
                raise


def _with_requirements(study: Study, interrupts: Interrupts, *, prepare_only: bool) -> Study:
    """Trains what the study requires, in order, unless that is finished."""
    missing = [name for name, config in study.requires.items() if not _is_trained(name, config)]
    if missing:  # What needs no model is checked before the long work.
        for arm, config in study.arms.items():
            unlimited = load_config(config, {"rollout.max_prompt_tokens": 0})
            with naming_arm(arm), quietly(), resolve_config(unlimited, training=True):
                pass
    begun = [run.config() for run in runs_in_study(study.out) if run.has_begun()]
    in_use = {
        Path(model).parent for config in begun for model in (config.model, config.teacher.model)
    }
    for name in missing:
        out = Path(study.requires[name].out).expanduser().absolute()
        if out in in_use and out.exists():
            raise UsageError(
                f"{name} now asks for more training than {out} had when the study's runs used it. "
                "Put its steps back, or give the study another --out."
            )
        if prepare_only:
            raise UsageError(
                f"The study requires a model that is not there. Run: ramet train {name}"
            )
        log.info("The study requires the model of %s, so that is trained first.", name)
        job = Job(name, study.requires[name], Path(name))
        slots = _slots(Need(rank_count(job.config.cluster), 1, "several"), jobs=1, runs=1)
        with Workers(slots, interrupts, on_cpu=False) as workers:
            workers.start(job)
            if workers.collect(seconds=None) != [(job, True)]:
                raise UsageError(f"The study cannot start, because `ramet train {name}` failed.")
    return replace(study, arms={arm: with_absolute_paths(own) for arm, own in study.arms.items()})


def _as_begun(study: Study) -> Study:
    """In a study from an earlier release, added seeds and arms have that release's defaults too."""
    former = [run for run in runs_in_study(study.out) if FORMER_HASHES in (run.info() or {})]
    runs_by_folder = {run.path.parent: run for run in former}
    arms, begun = dict(study.arms), [run.config() for run in runs_by_folder.values()]
    for arm, config in study.arms.items() if former else ():
        run = runs_by_folder.get(study.out / arm)
        arms[arm] = as_begun(config, run) if run else with_former_defaults(config, begun)
    return replace(study, arms=arms)


def _is_trained(name: str, config: Config) -> bool:
    with quietly(), resolve_config(config, training=True) as resolved:
        if is_finished(resolved, RunFolder(Path(config.out).expanduser())):
            return True
        try:
            with open_run(resolved, accept_changes=False):
                return False
        except OtherRunError as error:
            raise UsageError(
                f"The study requires {name}. {error.cause} Delete or move it."
            ) from None


def _do(study: Study, warm: Sequence[Job], runs: Sequence[Job], workers: Workers) -> list[str]:
    """A warm start goes before the first run that takes it over."""
    starts = {job.config.out: job for job in warm}
    waiting: list[Job] = []
    for job in runs:
        waiting += filter(None, [starts.pop(job.config.warmstart.reuse, None), job])
    unfinished, failed = {job.config.out for job in waiting}, []
    total, reported = len(waiting), -math.inf
    while waiting or workers.busy:
        ready = [job for job in waiting if job.config.warmstart.reuse not in unfinished]
        # The first run chooses the precision by a timing, and the others must follow it.
        if ready and workers.free and (not workers.busy or _has_begun(study)):
            waiting.remove(ready[0])
            log.info("Run %d of %d: %s.", total - len(waiting), total, ready[0].name)
            workers.start(ready[0])
            continue
        ended = workers.collect(seconds=1)
        for job, succeeded in ended:
            unfinished.remove(job.config.out)
            if not succeeded:
                lost = [run for run in waiting if run.config.warmstart.reuse == job.config.out]
                waiting = [run for run in waiting if run not in lost]
                failed += [run.name for run in lost or [job]]
                log.warning("%s failed. The study continues with what does not need it.", job.name)
        if ended and time.monotonic() > reported + REPORT_SECONDS:
            _report_progress(study)
            reported = time.monotonic()
    return failed


def _report_progress(study: Study) -> None:
    """A page that the user has edited is refused at the study's end, and does not stop its runs."""
    with suppress(UsageError):
        write_study_report(StudyFolder(study.out), study.out / "report.html")


def _has_begun(study: Study) -> bool:
    return any(run.info() for run in runs_in_study(study.out))


def _need(setup: "ModelSetup") -> Need:
    config, own = setup.config, setup.device_config
    processes = rank_count(config.cluster) + (0 if config.cluster.address else rollout_gpus(config))
    device = config.device if ":" in config.device else own.device.type
    return Need(processes, processes * own.memory.process_bytes(), device)


def _greatest(needs: Sequence[Need]) -> Need:
    """Arms on different devices run one at a time."""
    devices = {need.device for need in needs}
    return Need(
        max(need.processes for need in needs),
        max(need.memory for need in needs),
        devices.pop() if len(devices) == 1 else "several",
    )


def _slots(need: Need, jobs: int | None, runs: int) -> list[Slot]:
    import torch

    from ramet.launch.memory import total_memory

    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    machine = torch.get_num_threads(), gpus, 0.8 * total_memory()
    slots = plan_slots(need, *machine, min(runs, len(plan_slots(need, *machine, jobs))))
    if len(slots) > 1:
        log.info("%d runs go at a time. --jobs sets another number.", len(slots))
    return slots


def _checked(
    study: Study, jobs: Sequence[Job], display: Display
) -> tuple[StudyManifest, set[str], list[Need]]:
    """Makes every check that a run would make, for all of them, short of loading weights.

    Returns the names of the finished runs too, and what each unfinished arm needs.
    """
    problems, steps, needs = {}, {}, []
    finished: set[str] = set()
    for arm, config in study.arms.items():
        log.info("Checking arm %s.", arm)
        own = [job for job in jobs if job.name.split("/")[-2] == arm]
        placed = load_config(config, {"out": StudyFolder(study.out).run(arm, study.seeds[0]).path})
        with naming_arm(arm), resolve_config(placed, training=True) as resolved:
            steps[arm], problems[arm] = resolved.steps, _evaluated(resolved, study.metric)
            if problems[arm] != next(iter(problems.values())):
                raise UsageError(
                    f"It is evaluated on other problems than arm {next(iter(problems))}, so "
                    "they cannot be compared. Give all arms the same task.eval, task.seed, "
                    "eval.problems and eval.sets."
                )
            finished |= {job.name for job in own if _is_finished(resolved, job)}
            if any(job.name not in finished for job in own):
                # Torch is slow to import.
                from ramet.trainer.build import build_sft_batches, prepare_model

                setup = prepare_model(resolved, display)
                build_sft_batches(resolved, setup)
                needs.append(_need(setup))
    manifest = StudyManifest(list(study.arms), study.seeds, study.metric, steps, study.caveats())
    return manifest, finished, needs


def _evaluated(resolved: ResolvedConfig, metric: str) -> dict[str, list[tuple[str, Row]]]:
    sets = resolved.data.sets
    metric = "eval/pass@1" if metric == "auto" else metric
    if metric.count("/") == 1 and MAIN_SET not in sets:
        raise UsageError(
            f"None of the task's own problems are held out, so there is no {metric}. Set metric "
            f"to eval/{next(iter(sets))}/{metric.partition('/')[2]}."
        )
    return {name: [(p.id, p.row) for p in problems] for name, problems in sets.items()}


def _check_models(run: RunFolder) -> None:
    """Runs that are added would start from, or learn from, another model than this one did."""
    check_starting_model(run)
    teacher = run.config().teacher.model
    stored = (run.info() or {}).get("fingerprints", {})
    hashes = {"the teacher's files": base_fingerprint, "the teacher's weights": model_fingerprint}
    if any(key in stored and stored[key] != hashed(teacher) for key, hashed in hashes.items()):
        raise UsageError(
            f"The teacher {teacher} has changed since {run.path} learned from it. Put it back, or "
            "give the study another --out."
        )


def _is_finished(arm: ResolvedConfig, job: Job) -> bool:
    """It refuses a folder in which the run could not resume."""
    # The study's own warm starts do not exist yet. One that the user names must.
    own = {"warmstart.reuse": arm.config.warmstart.reuse}
    resolved = replace(arm, config=load_config(job.config, own))
    folder = RunFolder(Path(job.config.out))
    if folder.has_begun():
        _check_models(folder)
    if is_finished(resolved, folder):
        return True
    try:
        with open_run(resolved, accept_changes=False) as resume:
            is_in_rl = resume.start and resume.start.step
            info = folder.info() if is_in_rl and is_scheduled(resolved.config) else None
            if info and info["resolved"]["steps"] != resolved.steps:
                raise OtherRunError(
                    f"{folder.path} was begun for another number of steps, and its learning rate "
                    "or k has fallen to match, unlike a new run's."
                )
            return False
    except OtherRunError as error:  # Accepting changes would make the arm's runs unlike each other.
        fix = "Delete that folder, or give the study another --out."
        raise UsageError(f"{error.cause} {fix}") from None

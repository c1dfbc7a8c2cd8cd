"""Checks all of a study's runs, and then does them, as many at a time as the machine allows."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ramet.config import Config
from ramet.config.load import load_config, to_toml
from ramet.config.presets import is_scheduled
from ramet.errors import UsageError
from ramet.launch.process import rank_count, rollout_gpus
from ramet.metrics.callbacks import Pacer
from ramet.metrics.console import Display, quietly
from ramet.runs.atomic import write_atomic
from ramet.runs.folder import RunFolder, check_free, lock_folder, runs_in_study
from ramet.runs.migrate import arms_as_begun
from ramet.runs.provenance import base_fingerprint, check_starting_model, model_fingerprint
from ramet.runs.scores import join_metric, split_metric
from ramet.studies.arms import naming_arm
from ramet.studies.report import write_study_report
from ramet.studies.results import StudyFolder, StudyManifest
from ramet.studies.spec import Job, Study
from ramet.studies.sweep import Screening, plan_confirmation
from ramet.studies.workers import Need, launch
from ramet.trainer.resume import OtherRunError, is_finished, open_run
from ramet.trainer.validate import ResolvedConfig, resolve_config, with_absolute_paths
from ramet.types import Row
from ramet.utils.signals import Interrupts

if TYPE_CHECKING:
    from ramet.launch.local import ModelSetup

log = logging.getLogger(__name__)


def run_study(study: Study, *, prepare_only: bool = False, jobs: int | None = None) -> list[str]:
    """Returns the runs that failed. `jobs` is how many run at a time, by default all that fit."""
    study = replace(study, out=study.out.absolute())
    if StudyFolder(study.out).manifest() is None:
        check_free(study.out)
    with Interrupts().catching() as interrupts, Display().showing() as display:
        study = _with_requirements(study, interrupts, prepare_only=prepare_only)
        study = replace(study, arms=arms_as_begun(study.arms, runs_in_study(study.out), study.out))
        run_arms = partial(_run_arms, interrupts=interrupts, display=display, jobs=jobs)
        failed = run_arms(study, prepare_only=prepare_only)
        if prepare_only or failed or (final := plan_confirmation(study)) is None:
            return failed
        runner_up, best = final.arms
        log.info("Confirming %s against %s on %d fresh seeds.", best, runner_up, len(final.seeds))
        try:
            return [f"{final.out.name}/{name}" for name in run_arms(final)]
        finally:
            for folder in (StudyFolder(final.out), StudyFolder(study.out)):
                if folder.manifest():
                    _report_progress(folder)


def _run_arms(
    study: Study,
    interrupts: Interrupts,
    display: Display,
    jobs: int | None,
    *,
    prepare_only: bool = False,
) -> list[str]:
    folder = StudyFolder(study.out)
    warm, runs = study.jobs()
    manifest, finished, needs = _checked(study, [*warm, *runs], display)
    for caveat in manifest.caveats:
        log.warning(caveat)
    with lock_folder(study.out, "study"):
        folder.write_manifest(manifest)
        for job in (*warm, *runs):
            write_atomic(job.settings, to_toml(job.config))
        if prepare_only:
            return []
        report = partial(_report_progress, folder)
        after_run = partial(Pacer().call_if_due, report)
        failed = []
        try:
            for due in _rounds(folder, manifest, [j for j in runs if j.name not in finished]):
                reused = {job.config.warmstart.reuse for job in due}
                starts = [j for j in warm if j.config.out in reused and j.name not in finished]
                in_order = sorted(starts + due, key=lambda j: study.seeds.index(j.config.seed))
                failed += launch(in_order, needs, interrupts, jobs, after_run) if due else []
        except BaseException:
            report()
            raise
        return failed


def _rounds(folder: StudyFolder, manifest: StudyManifest, runs: list[Job]) -> Iterator[list[Job]]:
    """All the runs at once. A sweep that stops arms takes a seed at a time, without those."""
    if not manifest.stop_early:
        yield runs
        return
    announced: set[str] = set()
    for seed in manifest.seeds:
        stopped = Screening.read(folder, manifest).stopped
        for arm in sorted(stopped.keys() - announced):
            log.info("%s is stopped: %s.", arm, stopped[arm])
        announced |= stopped.keys()
        yield [job for job in runs if job.config.seed == seed and job.arm not in stopped]


def _report_progress(folder: StudyFolder) -> None:
    """A page that the user has edited is refused at the study's end, and does not stop its runs."""
    with suppress(UsageError):
        write_study_report(folder, folder.path / "report.html")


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
        if launch([job], [Need(rank_count(job.config.cluster), 1, "several")], interrupts):
            raise UsageError(f"The study cannot start, because `ramet train {name}` failed.")
    arms = {arm: with_absolute_paths(config) for arm, config in study.arms.items()}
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


def _need(setup: "ModelSetup") -> Need:
    config = setup.config
    processes = rank_count(config.cluster) + (0 if config.cluster.address else rollout_gpus(config))
    device = config.device if ":" in config.device else setup.device_config.device.type
    return Need(processes, processes * setup.device_config.memory.process_bytes(), device)


def _checked(
    study: Study, jobs: Sequence[Job], display: Display
) -> tuple[StudyManifest, set[str], list[Need]]:
    """Makes every check that a run would make, for all of them, short of loading weights.

    Returns the names of the finished runs too, and what each unfinished arm needs.
    """
    first = next(iter(study.arms))
    problems, steps, needs = {}, {}, []
    finished: set[str] = set()
    for arm, config in study.arms.items():
        log.info("Checking arm %s.", arm)
        arms_jobs = [job for job in jobs if job.arm == arm]
        placed = load_config(config, {"out": StudyFolder(study.out).run(arm, study.seeds[0]).path})
        with (
            naming_arm(arm),
            quietly(logging.INFO if arm == first else logging.WARNING),
            resolve_config(placed, training=True) as resolved,
        ):
            steps[arm] = resolved.steps
            problems[arm] = _evaluated(resolved, study)
            if problems[arm] != problems[first]:
                raise UsageError(
                    f"It is evaluated on other problems than arm {first}, so they cannot be "
                    "compared. Give all arms the same task.eval, task.seed, eval.problems and "
                    "eval.sets, and the same tasks: one with the weight 0 is only evaluated."
                )
            finished |= {job.name for job in arms_jobs if _is_finished(resolved, job)}
            if any(job.name not in finished for job in arms_jobs):
                # Torch is slow to import.
                from ramet.trainer.build import build_sft_batches, prepare_model

                setup = prepare_model(resolved, display)
                build_sft_batches(resolved, setup)
                needs.append(_need(setup))
    manifest = StudyManifest(list(study.arms), study.seeds, study.metric, steps, study.caveats())
    if study.sweep:
        manifest = replace(manifest, ranked=True, stop_early=study.sweep.stop_early)
    return manifest, finished, needs


def _evaluated(resolved: ResolvedConfig, study: Study) -> dict[str, list[tuple[str, Row]]]:
    """Each set's problems. It refuses an arm that lacks a set which the study is judged by."""
    score = split_metric(study.metric)[1].replace("auto", "pass@1")
    for name in study.judged_sets():
        if name not in resolved.graders:
            choices = " or ".join(join_metric(other, score) for other in resolved.graders)
            raise UsageError(
                f"It does not measure {join_metric(name, score)}, as it has no such held-out "
                f"problems. Give it some, or set metric to {choices}."
            )
    return {name: [(p.id, p.row) for p in members] for name, members in resolved.data.sets.items()}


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
    named = {"warmstart.reuse": arm.config.warmstart.reuse}
    resolved = replace(arm, config=load_config(job.config, named))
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

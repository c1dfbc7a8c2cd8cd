"""Checks all of a study's runs, and then does each in a process of its own."""

import logging
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ramet.config.load import load_config, to_toml
from ramet.errors import UsageError
from ramet.launch.process import python_command
from ramet.metrics.console import Display
from ramet.runs.atomic import write_atomic
from ramet.runs.folder import RunFolder, check_free, lock_folder
from ramet.studies.results import StudyFolder, StudyManifest, write_study_report
from ramet.studies.spec import Job, Study
from ramet.trainer.resume import OtherRunError, is_finished, open_run
from ramet.trainer.validate import ResolvedConfig, resolve_config
from ramet.types import MAIN_SET, Row
from ramet.utils.signals import Interrupts

log = logging.getLogger(__name__)


def run_study(study: Study, *, prepare_only: bool = False) -> list[str]:
    """Returns the runs that failed."""
    study = replace(study, out=study.out.absolute())
    folder = StudyFolder(study.out)
    if folder.manifest() is None:
        check_free(study.out)
    with Interrupts().catching(), Display().showing() as display:
        with display.without_repeats():
            manifest, finished = _checked(study, display)
        warm, runs = ([job for job in jobs if job.name not in finished] for jobs in study.jobs())
        for caveat in manifest.caveats:
            log.warning(caveat)
        with lock_folder(study.out, "study"):
            folder.write_manifest(manifest)
            for jobs in study.jobs():
                for job in jobs:
                    write_atomic(job.settings, to_toml(job.config))
            return [] if prepare_only else _do(study, warm, runs)


def execute(job: Job) -> int:
    """A process of its own gives all its memory back, and takes no other run with it if it dies."""
    command = python_command("ramet", "train", job.settings)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.terminate()
            process.wait()
            raise


def _do(study: Study, warm: Sequence[Job], runs: Sequence[Job]) -> list[str]:
    starts, broken, failed = {job.config.out: job for job in warm}, set(), []
    for number, job in enumerate(runs, 1):
        reused = job.config.warmstart.reuse
        if start := starts.pop(reused, None):
            log.info("\nThe warm start of seed %d.", job.config.seed)
            if execute(start):
                broken.add(reused)
        log.info("\nRun %d of %d: %s.", number, len(runs), job.name)
        if reused in broken or execute(job):
            failed.append(job.name)
            why = "cannot start, as its warm start failed" if reused in broken else "failed"
            log.warning("%s %s. The study continues with the others.", job.name, why)
        write_study_report(StudyFolder(study.out), study.out / "report.html")
    return failed


def _checked(study: Study, display: Display) -> tuple[StudyManifest, set[str]]:
    """Makes every check that a run would make, for all of them, short of loading weights.

    Returns the names of the finished runs too.
    """
    jobs, problems, steps = [job for kind in study.jobs() for job in kind], {}, {}
    finished: set[str] = set()
    for arm, config in study.arms.items():
        log.info("Checking arm %s.", arm)
        try:
            with resolve_config(config, training=True) as resolved:
                steps[arm], problems[arm] = resolved.steps, _evaluated(resolved, study.metric)
                if problems[arm] != next(iter(problems.values())):
                    raise UsageError(
                        f"It is evaluated on other problems than arm {next(iter(problems))}, so "
                        "they cannot be compared. Give all arms the same task.eval, task.seed, "
                        "eval.problems and eval.sets."
                    )
                own = [job for job in jobs if job.name.split("/")[-2] == arm]
                finished |= {job.name for job in own if _is_finished(resolved, job)}
                if any(job.name not in finished for job in own):
                    # Torch is slow to import.
                    from ramet.trainer.build import build_sft_batches, prepare_model

                    build_sft_batches(resolved, prepare_model(resolved, display))
        except UsageError as error:
            raise UsageError(f"Arm {arm}: {error}") from None
    return StudyManifest(
        list(study.arms), study.seeds, study.metric, steps, study.caveats()
    ), finished


def _evaluated(resolved: ResolvedConfig, metric: str) -> dict[str, list[tuple[str, Row]]]:
    sets = resolved.data.sets
    if metric.count("/") == 1 and MAIN_SET not in sets:
        raise UsageError(
            f"None of the task's own problems are held out, so there is no {metric}. Set metric "
            f"to eval/{next(iter(sets))}/{metric.partition('/')[2]}."
        )
    return {name: [(p.id, p.row) for p in problems] for name, problems in sets.items()}


def _changes_schedule(resolved: ResolvedConfig, folder: RunFolder) -> bool:
    info = folder.info()
    falls = resolved.config.optim.schedule != "constant"
    return falls and info is not None and info["resolved"]["steps"] != resolved.steps


def _is_finished(arm: ResolvedConfig, job: Job) -> bool:
    """It refuses a folder in which the run could not resume."""
    # The study's own warm starts do not exist yet. One that the user names must.
    own = {"warmstart.reuse": arm.config.warmstart.reuse}
    resolved = replace(arm, config=load_config(job.config, own))
    folder = RunFolder(Path(job.config.out))
    if is_finished(resolved, folder):
        return True
    try:
        with open_run(resolved, accept_changes=False) as resume:
            if resume.start and resume.start.step and _changes_schedule(resolved, folder):
                raise OtherRunError(
                    f"{folder.path} was begun for another number of steps, and its learning rate "
                    "has fallen to match, unlike a new run's."
                )
            return False
    except OtherRunError as error:  # Accepting changes would make the arm's runs unlike each other.
        fix = "Delete that folder, or give the study another --out."
        raise UsageError(f"{error.cause} {fix}") from None

"""The Modal app, and fetching from its volume."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import modal

from ramet.errors import ClusterError, UsageError, first_line
from ramet.metrics.console import show
from ramet.modal.attempt import GRACE_SECONDS, LONGEST_SECONDS, ModalCall, attempt
from ramet.modal.launch import CACHE, FETCHED, PREPARING_SECONDS, ROOT, Launch
from ramet.runs.atomic import writing_into

RUNS_VOLUME, CACHE_VOLUME = "ramet-runs", "ramet-cache"
RETRIES = 10
"""The most that Modal allows. Pre-emptions do not count against them."""
CACHES = {
    "HF_HOME": "huggingface",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "VLLM_CACHE_ROOT": "vllm",
}
"""The folders of the cache volume, by the variables that name them."""
SANDBOX_PACKAGES = ("bubblewrap", "libseccomp2")
"""Modal runs containers under gVisor, which has no Landlock."""
FLASHINFER_KERNELS = "python -m flashinfer download-kernels || echo 'vLLM will not use FlashInfer.'"
"""Without nvcc, vLLM needs these. Its own command runs this one, but needs a GPU to start."""


def build(launch: Launch) -> tuple[Any, Any, Any, Any]:
    """The app, and its functions: with GPUs, without, and for stages.

    Nothing is sent until the app runs."""
    # It has this Python, which the functions are pickled by.
    image = modal.Image.debian_slim().apt_install(*SANDBOX_PACKAGES).pip_install(*launch.packages())
    if "vllm" in launch.extras:
        image = image.run_commands(FLASHINFER_KERNELS)
    # Only now, since a volume cannot be mounted on a folder that the build has written to.
    image = image.env({name: str(CACHE / folder) for name, folder in CACHES.items()})
    # As a folder, since as Python source it would come without its recipes and templates.
    image = image.add_local_dir(Path(__file__).parents[1], "/root/ramet", ignore=["**/__pycache__"])
    for here, there in launch.uploads.items():
        image = (image.add_local_dir if Path(here).is_dir() else image.add_local_file)(here, there)
    volumes = {
        str(path): modal.Volume.from_name(name, create_if_missing=True)
        for path, name in ((ROOT, RUNS_VOLUME), (CACHE, CACHE_VOLUME))
    }
    app = modal.App("ramet")
    define = partial(app.function, image=image, serialized=True, include_source=False)
    attempts = partial(
        define,
        volumes=volumes,
        secrets=[modal.Secret.from_name(name) for name in launch.secrets],
        retries=modal.Retries(max_retries=RETRIES, initial_delay=1.0, backoff_coefficient=1.0),
        single_use_containers=True,  # Each attempt then sees the volume as it is now.
    )
    seconds = int(min(LONGEST_SECONDS, launch.hours * 3600 + GRACE_SECONDS))
    heavy = attempts(name="run", timeout=seconds, **launch.container())
    light = attempts(name="prepare", cpu=2, memory=8192, timeout=PREPARING_SECONDS + GRACE_SECONDS)
    # Started again, it would start runs that are still under way.
    stages = define(name="stages", timeout=LONGEST_SECONDS, nonpreemptible=True)
    return app, heavy(in_container), light(in_container), stages(run_stages)


def in_container(call: ModalCall) -> int:
    def commit() -> None:
        if not modal.is_local():
            modal.Volume.from_name(RUNS_VOLUME).commit()
            modal.Volume.from_name(CACHE_VOLUME).commit()

    return attempt(call, commit)


def run(launch: Launch) -> int:
    """Returns 0, or the status of the first call that failed."""
    show(launch.text(), sys.stderr)
    if launch.evaluated:
        with _explained():
            parts = modal.Volume.from_name(RUNS_VOLUME).read_file(f"{launch.evaluated}/config.toml")
            settings = b"".join(parts)
        launch.add_files_of(settings.decode())
    app, heavy, light, conductor = build(launch)
    with _explained(), modal.enable_output(), app.run(detach=launch.detach):
        if status := run_stages([launch.preparation], heavy, light):
            return status
        if not launch.detach:
            return run_stages(launch.stages, heavy, light)
        if len(launch.stages) == 1:  # A detached app keeps only its last call alive.
            heavy.spawn(launch.stages[0][0])
        else:
            conductor.spawn(launch.stages, heavy, light)
        show("It runs without this command. `modal app list` shows it.", sys.stderr)
        return 0
    raise KeyboardInterrupt  # Modal has caught it, and has stopped the app.


def run_stages(stages: list[list[ModalCall]], heavy: Any, light: Any) -> int:
    failed = 0
    for stage in stages:
        started = [(light if call.light else heavy).spawn(call) for call in stage]
        for call, running in zip(stage, started, strict=True):
            if status := _status(running):
                show(f"ramet {' '.join(call.arguments)}: status {status}", sys.stderr)
                failed = failed or (status if status > 0 else 128 - status)
    return failed


def _status(running: Any) -> int:
    try:
        return int(running.get())
    except Exception as error:  # Modal raises here whatever the last attempt raised.
        show(f"ramet: Modal has given up on a call ({first_line(error)}).", file=sys.stderr)
        return 1


def fetch(name: str, out: Path, *, checkpoints: bool) -> int:
    """Copies a folder of the volume into `out`. Returns how many files that was."""
    count = 0
    with _explained():
        volume = modal.Volume.from_name(RUNS_VOLUME)
        entries = volume.listdir(name, recursive=True)
        with writing_into(out) as scratch:
            (scratch / FETCHED).write_text(name, encoding="utf-8")
            for entry in (entry for entry in entries if entry.type.name == "FILE"):
                parts = PurePosixPath(entry.path.lstrip("/")).relative_to(name).parts
                if any(p[0] == "." or (p == "checkpoints" and not checkpoints) for p in parts):
                    continue
                path = scratch.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    file.writelines(volume.read_file(entry.path))
                count += 1
    return count


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except modal.exception.AuthError:
        raise UsageError("Modal has no valid login on this machine. Run: modal setup") from None
    except (modal.exception.NotFoundError, FileNotFoundError) as error:
        hint = f"`modal volume ls {RUNS_VOLUME} runs` lists the runs."
        raise UsageError(f"Modal does not find something ({first_line(error)}). {hint}") from None
    except modal.exception.Error as error:
        raise ClusterError(f"Modal has failed ({first_line(error)}).") from error

"""Everything that a launch will do, worked out and checked without Modal or an account."""

import json
import math
import os
import re
import shlex
import textwrap
import tomllib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from ramet.config import Config
from ramet.config.advice import config_warnings, cost_warning, count_responses
from ramet.config.engines import ENGINES
from ramet.config.judge import LOOPBACK
from ramet.config.load import CODE, flatten, general_key, load_config, to_toml
from ramet.config.task import COMMAND
from ramet.data.readers import is_data_file
from ramet.errors import UsageError
from ramet.execution.objects import pack_objects
from ramet.execution.user_code import source_file
from ramet.launch.gpus import GIGABYTES, Card, parse_cards
from ramet.launch.process import ranks_for, rollout_gpus
from ramet.launch.shipping import code_files, locations, path_under, real_specs, relocate
from ramet.modal.attempt import LONGEST_SECONDS, ModalCall
from ramet.runs.folder import check_free, run_path
from ramet.studies.spec import Study
from ramet.trainer.validate import check_training_settings, with_absolute_paths
from ramet.utils.redact import holds_credential

DEFAULT_GPU = "A100-80GB"
SAVE_MINUTES = 15.0
"""A pre-emption leaves 30 seconds, in which a large model cannot be saved."""
PREPARING_SECONDS = 3600
"""For a call without a GPU, beside the hours of the launch."""
CPUS_EACH, GIGABYTES_EACH = 4, 32
ROOT, CACHE, FILES = PurePosixPath("/work"), PurePosixPath("/cache"), PurePosixPath("/files")
DEFAULT_HOURS = 24.0
FETCHED = ".fetched"
"""A file that names the run which a local folder was fetched from."""
_READ_BY_EVAL = ("tokenizer", "task.", "tasks.", "eval.", "rollout.engine", "lora.quantize")


@dataclass(slots=True)
class Launch:
    """The plan of a launch: its hardware, packages, uploads and calls."""

    gpu: str | None
    """As for --gpu. If it is not given, the first run's settings say how many are rented."""
    hours: float
    secrets: list[str]
    pip: list[str]
    detach: bool
    uploads: dict[str, str] = field(default_factory=dict)
    """Local files and folders, with where each goes."""
    extras: set[str] = field(default_factory=set)
    stages: list[list[ModalCall]] = field(default_factory=list)
    """The calls of one stage run side by side."""
    preparation: list[ModalCall] = field(default_factory=list)
    """They fetch the data and check the runs, before any GPU is rented."""
    notes: list[str] = field(default_factory=list)
    memory: list[str] = field(default_factory=list)
    changed: dict[str, Any] = field(default_factory=dict)
    """The settings that are not the defaults."""
    out: str | None = None
    evaluated: str | None = None
    """A run on the volume, whose files are known only once its settings have been fetched."""
    objects: bytes = b""
    card: Card | None = None
    num_gpus: int = 0
    _id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def __post_init__(self) -> None:
        self._rent(self.gpu or DEFAULT_GPU)
        if not 0.1 <= self.hours < math.inf:
            raise UsageError(f"The limit is {self.hours:g} hours. Give 0.1 or more.")
        named = [*self.secrets, *self.pip]
        if any("=" in name for name in self.secrets) or holds_credential("", named):
            raise UsageError(
                "A flag seems to hold a key. Store it with `modal secret create NAME KEY=VALUE`, "
                "and give only its name, as --secret NAME."
            )

    def _rent(self, gpu: str) -> None:
        if gpu.lower() == "none":
            return
        card, count = parse_cards(gpu)
        if card.name not in GIGABYTES or (count or 1) > (4 if card.name == "A10" else 8):
            raise UsageError(
                f"--gpu is {gpu!r}, which Modal does not have. A container has up to 4 of the "
                f"A10, or up to 8 of another of: {', '.join(GIGABYTES)}. Or give none."
            )
        self.card, self.num_gpus = card, count or 1

    def container(self) -> dict[str, Any]:
        """What is reserved, as the arguments of a function of Modal's. Memory is in MiB."""
        return {
            "gpu": self.card and f"{self.card.name}:{self.num_gpus}",
            "cpu": CPUS_EACH * max(self.num_gpus, 1),
            "memory": 1024 * (GIGABYTES_EACH * self.num_gpus or 8),
        }

    def add_files(self, paths: Sequence[str]) -> None:
        for path in paths:
            if not os.path.exists(path):
                raise UsageError(f"--file is {path}, which does not exist.")
            self._upload(str(Path(path).resolve()))

    def add_run(self, verb: str, config: Config, *, accept_changes: bool) -> None:
        """`verb` is train or check."""
        config = with_absolute_paths(config)
        name = run_path(config, "+".join(config.tasks) or config.task.name.replace("auto", "run"))
        out = on_volume(str(name) if config.out == "auto" else config.out)
        config = load_config(self._placed(config), {"out": out})
        file = f"launches/{self._id}.toml"
        files = {file: to_toml(config)}
        command = [verb, file, "--accept-changes"] if accept_changes else [verb, file]
        self.stages = [[self._call(verb, command, files)]]
        if verb == "train":
            self.out = out
            self.preparation = [self._cpu_call("prepare", [*command, "--prepare"], files)]
            if gpu := self.container()["gpu"]:  # Its model may be readable only there.
                self.preparation += [self._cpu_call("plan", ["check", file, "--gpu", gpu], files)]
        self.notes = _work(config)
        self.changed = flatten(config.model_dump(exclude_defaults=True))

    def add_evaluation(self, run: str | None, overrides: Mapping[str, Any]) -> None:
        """`run` is on the volume, and only there are its settings known."""
        if run is None and "model" not in overrides:
            raise UsageError(
                "There is nothing to evaluate. Give a run on the volume, or --model NAME."
            )
        if self.num_gpus > 1:
            raise UsageError("Evaluation uses one GPU. Give --gpu without a count.")
        config = self._shipped(with_absolute_paths(load_config(None, overrides)))
        given = {key: flatten(config.model_dump())[key] for key in flatten(overrides)}
        if "out" in given:
            self.out = given["out"] = on_volume(given["out"])
        flags = [f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in given.items()]
        self.evaluated = run and on_volume(run)
        self.stages = [[self._call("eval", ["eval", *filter(None, [self.evaluated]), *flags], {})]]

    def add_files_of(self, settings: str) -> None:
        """Uploads again what a run was trained with, given its config.toml."""
        values = flatten(tomllib.loads(settings.replace(f'"{FILES}/', '"/')))
        needed = {key: values[key] for key in values if key.startswith(_READ_BY_EVAL)}
        config = load_config(None, needed)
        adapted = values["lora.rank"] not in (0, "auto") and os.path.isdir(values["model"])
        self._shipped(load_config(config, {"model": values["model"]} if adapted else {}))

    def add_study(self, study: Study) -> None:
        if study.requires:
            raise UsageError(
                f"On Modal a study cannot require other runs. Train {', '.join(study.requires)} "
                "first, name the models in the study's file, and remove its `requires`."
            )
        if study.sweep and (study.sweep.confirm or study.sweep.stop_early):
            raise UsageError(
                "On Modal all of a sweep's runs are planned at the start, so remove `confirm` and "
                "`stop_early`. To confirm its best arm, make a study of the two best on new seeds."
            )
        self.out = on_volume(study.out.as_posix())
        arms = {arm: self._placed(config) for arm, config in study.arms.items()}
        study, file = replace(study, arms=arms, out=Path(self.out)), f"launches/{self._id}.toml"
        prepare = ["study", file, "--out", self.out, "--prepare"]
        rounds = [[job.settings for job in jobs] for jobs in study.jobs() if jobs]
        share = self.hours * 3600 / sum(map(len, rounds))
        if self.detach and len(rounds) * share + PREPARING_SECONDS > LONGEST_SECONDS:
            raise UsageError("A detached study must end within a day. Lower --max-hours.")
        self.preparation = [self._cpu_call("prepare", prepare, {file: study.to_toml()})]
        for paths in rounds:
            calls = (self._call(path.stem, ["train", path.as_posix()], {}) for path in paths)
            self.stages.append([replace(call, seconds=share) for call in calls])
        self.stages.append([self._cpu_call("report", ["report", self.out], {})])
        self.notes = [
            f"{arm}, each seed: {line}" for arm, config in arms.items() for line in _work(config)
        ]

    def packages(self) -> list[str]:
        """ramet's requirements, at the versions that are installed here.

        vLLM needs its own torch, transformers and others, so with it pip chooses the versions.
        """
        packages = []
        for requirement in metadata.requires("ramet") or []:
            wanted, _, marker = map(str.strip, requirement.partition(";"))
            extra = re.search(r"extra == .(\w+)", marker)
            if not extra or extra[1] in self.extras:  # Any other marker asks for Linux.
                packages.append(wanted if "vllm" in self.extras else _pinned(wanted))
        return [*packages, *self.pip]

    def text(self) -> str:
        calls = [*self.preparation, *chain(*self.stages)]
        container, count = self.container(), sum(not call.light for call in calls)
        each = f", shared equally by {count} trainings" if count > 1 else ""
        rows = {
            "Memory": [*dict.fromkeys(self.memory)],
            "Work": self.notes,
            "At most": [f"{self.hours:g} hours ({self.hours * self.num_gpus:g} GPU hours){each}"],
            "Container": [f"{container['gpu'] or 'no GPU'}, {container['cpu']} CPUs"],
            "Packages": textwrap.wrap(" ".join(self.packages()), 88, break_on_hyphens=False),
            "Secrets": self.secrets or ["none"],
            "Uploads": [f"{here} -> {there}" for here, there in self.uploads.items()] or ["none"],
            "Commands": [
                shlex.join(["ramet", *call.arguments]) + (" (no GPU)" if call.light else "")
                for call in calls
            ],
            "Settings": [f"{key} = {json.dumps(value)}" for key, value in self.changed.items()],
            "Results": [f"ramet modal fetch {shlex.quote(self.out)}"] if self.out else [],
        }
        return "\n".join(
            f"{'' if i else name:<10} {line}" for name in rows for i, line in enumerate(rows[name])
        )

    def _call(self, name: str, arguments: list[str], files: dict[str, str]) -> ModalCall:
        name = f"{self._id}-{name}"
        gpus, seconds = self.num_gpus, self.hours * 3600
        return ModalCall(name, arguments, files, str(ROOT), gpus, seconds, objects=self.objects)

    def _cpu_call(self, name: str, arguments: list[str], files: dict[str, str]) -> ModalCall:
        call = self._call(name, arguments, files)
        return replace(call, gpus=0, seconds=PREPARING_SECONDS, light=True)

    def _placed(self, config: Config) -> Config:
        """Every GPU is given work: a rank, or in async mode a rollout worker."""
        cluster = config.cluster
        if cluster.address:
            raise UsageError("On Modal a run has a private Ray. Leave out cluster.address.")
        if "wandb" in config.log.to and config.log.mode != "offline" and not self.secrets:
            raise UsageError(
                "W&B needs WANDB_API_KEY. Add --secret NAME, or set log.mode to offline."
            )
        actors = rollout_gpus(config)
        if self.gpu is None:
            self.gpu = f"{DEFAULT_GPU}:{cluster.workers + actors}"
            self._rent(self.gpu)
        ranks = ranks_for(config, self.num_gpus) if self.num_gpus else cluster.workers
        self.extras |= {*config.log.to, "ray"} if actors else {*config.log.to}
        minutes = config.checkpoint.minutes or SAVE_MINUTES
        placement = {"cluster.workers": ranks, "device": "auto", "checkpoint.minutes": minutes}
        config = load_config(config, placement)
        check_training_settings(config)
        shipped = self._shipped(config)
        self._check_memory(config)
        return shipped

    def _check_memory(self, config: Config) -> None:
        """Refuses a run that cannot fit. It reads the model's config, and no weights."""
        if (gpu := self.container()["gpu"]) is None:
            return
        from ramet.check.plan import plan_run

        try:
            findings = plan_run(config, gpu)
        except UsageError:  # The model may be on the volume, or need a token that only Modal has.
            self.memory.append(f"not known, since {config.model} cannot be read from here")
            return
        if findings.problems:
            raise UsageError(findings.problems[0])
        self.memory.append(findings.figures["Memory"])

    def _shipped(self, config: Config) -> Config:
        """The settings, with each local file's place in the container."""
        if any(task.agent.startswith(COMMAND) for task in config.task_configs().values()):
            raise UsageError(
                "Modal's image would not have a command's program and files. Give task.agent as "
                "my.py:name, with its packages in --pip."
            )
        is_judged = any(task.is_judged() for task in config.task_configs().values())
        if is_judged and urlsplit(config.judge.base_url).hostname in LOOPBACK:
            raise UsageError(
                "A container on Modal cannot reach a judge on this machine. Give judge.base_url an "
                "address that it can, with the key in a --secret, or set it to local."
            )
        named = locations(config)
        self.objects = pack_objects(named, "Modal")
        places = {spec: path_under(FILES, real) for spec, real in real_specs(config).items()}
        if missing := [file for file in map(source_file, places) if not file.is_file()]:
            raise UsageError(f"{missing[0]} does not exist.")
        for path in code_files(config):
            self._upload(path)
        for key, values in named.items():
            for location in values:
                path = location if os.path.exists(location) else location.partition(":")[0]
                if general_key(key) in CODE and not os.path.isdir(path):  # A reward model's is one.
                    continue
                if os.path.isabs(path) and os.path.exists(path):
                    places[location] = self._upload(path) + location[len(path) :]
                elif path.startswith((".", "/", "~")) or is_data_file(Path(path)):
                    raise UsageError(f"{key} is {location}, which does not exist on this machine.")
        prefixes = {location.partition(":")[0] for location in chain(*named.values())}
        self.extras |= prefixes & {"gym", "openenv", "textarena"}
        if config.lora.quantize != "off" or config.optim.states == "8bit":
            self.extras.add("bitsandbytes")
        if package := ENGINES[config.rollout.engine].package:
            self.extras.add(package)
        return relocate(config, places)

    def _upload(self, path: str) -> str:
        return self.uploads.setdefault(path, path_under(FILES, path))


def _work(config: Config) -> list[str]:
    """What a run generates, as far as its settings show, and their warnings."""
    warnings = config_warnings(config)
    rollout = config.rollout
    if config.epochs:
        tokens = rollout.prompts * rollout.samples * rollout.max_tokens
        notes = [f"at most {tokens:,} tokens to generate a step, for {config.epochs:g} epochs"]
    else:
        problems = config.eval.problems * (max(1, len(config.tasks)) + len(config.eval.sets))
        trained, evaluated = count_responses(config, config.steps, problems)
        warnings += filter(None, [cost_warning(trained, evaluated)])
        tokens = trained * rollout.max_tokens + evaluated * config.eval_sampling().max_tokens
        notes = [
            f"at most {tokens:,} tokens to generate",
            f"{trained:,} responses to train, and at most {evaluated:,} to evaluate",
        ]
    return notes + [f"Warning: {text}" for text in warnings]


def check_fetchable(name: str, out: Path) -> None:
    """A fetch may write into a new folder, or over an earlier fetch of the same run."""
    mark = out / FETCHED
    if not mark.is_file() or mark.read_text(encoding="utf-8") != name:
        check_free(out)


def on_volume(path: str) -> str:
    relative = PurePosixPath(path)
    if path.startswith(("/", "~")) or ".." in relative.parts or not relative.parts:
        raise UsageError(
            f"{path} is to be on Modal's volume. Give a relative path, such as runs/mine."
        )
    return relative.as_posix()


def _pinned(requirement: str) -> str:
    match = re.match(r"([\w.-]+)(\[.*?\])?", requirement)
    assert match is not None
    try:
        # A local label such as +cpu names a build that the container must not have.
        return f"{match[0]}=={metadata.version(match[1]).partition('+')[0]}"
    except metadata.PackageNotFoundError:
        return requirement

"""TRL's `GRPOTrainer`. It has no loop of its own: it calls `ramet.train`."""

import json
import logging
import re
import time
from collections.abc import Mapping, Sequence, Sized
from dataclasses import asdict
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ramet import api
from ramet.config.task import TaskConfig
from ramet.data.pictures import PictureReader
from ramet.data.tables import check_table, table_rows
from ramet.deploy.export import check_destination, export_policy
from ramet.deploy.hub import Repository, open_repository
from ramet.errors import UsageError
from ramet.execution.user_code import short_name
from ramet.metrics.console import Display, show
from ramet.models.loading import read_model_info
from ramet.models.reward_model import RewardModel
from ramet.report.result import Result
from ramet.rewards.verdicts import ENVIRONMENT
from ramet.runs.atomic import writing_into
from ramet.runs.folder import RunFolder
from ramet.runs.policies import SavedPolicy
from ramet.trainer.objects import name_objects
from ramet.trl import parts
from ramet.trl.accelerator import Accelerator
from ramet.trl.config import (
    GRPOConfig,
    batches,
    chosen,
    episode_settings,
    ignored,
    missing_loggers,
    read_config,
    steps_an_epoch,
    translate,
    trusts_model,
)
from ramet.trl.logs import (
    LoggedMetrics,
    StateKeeper,
    TrainerState,
    check_trainer_callback,
    set_metrics,
    trl_metrics,
)
from ramet.trl.model import TrainerModel
from ramet.trl.runs import STATE_FILE, find_run, next_run, warn_of_foreign_files

log = logging.getLogger(__name__)

NOT_OVERRIDABLE = re.compile(
    r"_?(compute_loss|training_step|prediction_step|log|create_(?!model_card)\w+|get_\w+|prepare_inputs|"
    r"generate\w*|calculate_rewards|save_checkpoint)"
)
"""Methods of TRL's trainer that a subclass may override, and that ramet would never call."""


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: dict[str, float]


class GRPOTrainer:
    """TRL's trainer of this name, on ramet's engine and learner.

    Args:
        model: A Hub name, a folder, or a model, which has the trained weights after `train`.
        reward_funcs: A function in TRL's form or a reward model, or a list of them.
        args: A `GRPOConfig`, which may be TRL's own.
        train_dataset: Rows with a `prompt`, which is text or a conversation, and any `image` or
            `images`.
        eval_dataset: The same, or a dict of such sets, for `evaluate` and `eval_strategy`.
        processing_class: A tokenizer or a processor, in place of the model's own.
        reward_processing_classes: For each reward, a reward model's tokenizer or None.
        callbacks: Instances of `ramet.Callback` or of transformers' `TrainerCallback`.
        peft_config: A `peft.LoraConfig`.
        quantization_config: A `BitsAndBytesConfig` for nf4.
        tools: Functions that the model may call.
        environment_factory: What makes each episode's environment, whose methods are tools.
        others: TRL's other arguments, such as `rollout_func`, which are refused.

    Examples:
        >>> from ramet.trl import GRPOTrainer
        >>> def brevity(completions, **_): return [-len(text) for text in completions]
        >>> GRPOTrainer("Qwen/Qwen3-0.6B", brevity, train_dataset=rows).train()  # doctest: +SKIP
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        *,
        peft_config: Any = None,
        quantization_config: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        **others: Any,
    ) -> None:
        if name := next((k for k, v in others.items() if v not in (None, (None, None))), None):
            raise UsageError(f"ramet.trl's GRPOTrainer does not have the argument {name}.")
        if environment_factory is None and (reward_funcs is None or train_dataset is None):
            raise UsageError("GRPOTrainer needs both reward_funcs and a train_dataset.")
        name = getattr(model, "name_or_path", model)
        self.args = args or GRPOConfig(f"{Path(name).name}-GRPO")
        config = self._config()
        self.accelerator = Accelerator(config.use_cpu)
        self._episodes = tools, environment_factory
        self.train_dataset, self.eval_dataset = self._table(train_dataset), eval_dataset
        self.processing_class, self.state = processing_class, self._new_state()
        self.result: Result | None = None
        """ramet's `Result` of the last `train`."""
        self.reward_funcs = self._reward_objects(reward_funcs, reward_processing_classes)
        self._logged = LoggedMetrics()
        self._callbacks: list[Any] = []
        for callback in callbacks or ():
            self.add_callback(callback)
        self._repository: Repository | None = None
        self._pushed: SavedPolicy | None = None
        with Display().showing():
            self._model = TrainerModel(
                model, config, peft_config, quantization_config, has_pictures=self._has_pictures
            )
            self._settings()  # So that a mistake is reported now.
            if names := ", ".join(ignored(config)):
                log.info("These concern only TRL's machinery, and are ignored: %s.", names)
            for name in missing_loggers(config):
                log.warning("report_to has %r, which ramet lacks or which is not installed.", name)
        if processing_class is None and self._model.name:
            info = read_model_info(
                self._model.name, trusted=trusts_model(config), vision=self._model.vision
            )
            self.processing_class = info.processor.stock if info.processor else info.tokenizer

    def __init_subclass__(cls) -> None:
        if name := next(filter(NOT_OVERRIDABLE.fullmatch, vars(cls)), None):
            raise UsageError(
                f"{cls.__name__} overrides {name}, which ramet never calls. Give ramet.train an "
                "advantage, a loss or a callback of your own."
            )

    @property
    def model(self) -> Any:
        """The model with any adapter, and with its trained weights after `train`.

        One that was given by name is loaded on the CPU when it is first asked for. Before `train`,
        that model is then the one that is trained, so a change to it counts.
        """
        return self._model.get()

    @property
    def reward_func_names(self) -> list[str]:
        """What each of `reward_funcs` is called in the logs."""
        named, _ = name_objects(None, {"task.reward": self.reward_funcs})
        return [short_name(spec) for spec in named.task.reward]

    @property
    def hub_model_id(self) -> str | None:
        """The repository's whole name, once it has been opened."""
        return self._repository.id if self._repository else None

    def is_world_process_zero(self) -> bool:
        """Whether this is the process that logs and saves."""
        return self.accelerator.is_main_process

    def add_callback(self, callback: Any) -> None:
        """Takes a callback, or its class."""
        callback = callback() if isinstance(callback, type) else callback
        if hasattr(callback, "on_init_end"):
            check_trainer_callback(callback)
        self._callbacks.append(callback)

    def train(
        self, resume_from_checkpoint: Any = None, *, accept_changes: bool = False
    ) -> TrainOutput:
        """Starts a new run in `output_dir`, or resumes the newest one, or the one at this path.

        With `accept_changes`, it resumes even if the arguments, the data or a reward have changed.
        """
        args, start, rows = self._config(), time.monotonic(), len(self.train_dataset)
        resumed = find_run(args, resume_from_checkpoint or args.resume_from_checkpoint)
        if not resumed:  # So that `save_model` is not refused only after the training.
            check_destination(Path(args.output_dir), self._model.name)
        with Display().showing():
            warn_of_foreign_files(Path(args.output_dir))
        run = resumed or next_run(args)
        settings = self._settings(resumed) | {"out": run.path}
        if settings["eval.every"]:
            settings |= _eval_settings(self.eval_dataset)
        pushes = args.push_to_hub and self.is_world_process_zero()
        if pushes:
            self._open_repository()
        self.state = self._new_state()
        theirs = [callback for callback in self._callbacks if hasattr(callback, "on_init_end")]
        keeper = StateKeeper(
            args,
            self.args,
            self.state,
            theirs,
            self.reward_func_names,
            self._logged,
            rows,
            has_eval_sets=isinstance(self.eval_dataset, Mapping),
        )
        callbacks = [keeper, *(callback for callback in self._callbacks if callback not in theirs)]
        try:
            self.result = api.train(settings, callbacks=callbacks, accept_changes=accept_changes)
            if not self.state.max_steps:  # The run was over already.
                keeper.catch_up(self.result.history, run)
        finally:
            if self.state.global_step:
                self._model.take_weights(run)
        losses = [row["train/loss"] for row in self.result.history if "train/loss" in row]
        seconds = time.monotonic() - start
        metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": len(losses) * batches(args).prompts / seconds,
            "train_steps_per_second": self.state.global_step / seconds,
            "train_loss": fmean(losses or [0.0]),
            "epoch": self.state.epoch,
        }
        self.state.log_history.append(metrics | {"step": self.state.global_step})
        if pushes and args.hub_strategy != "end":
            try:
                self.push_to_hub()
            except UsageError as error:  # The script has yet to save the model.
                with Display().showing():
                    log.warning("%s", error)
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def evaluate(self, eval_dataset: Any = None) -> dict[str, float]:
        """The rewards under TRL's names, such as `eval_reward`, and pass@k as `eval_pass@K`.

        Each of a dict of sets also has its own, such as `eval_NAME_reward`.
        """
        if not self.is_world_process_zero():
            return {}
        table = self.eval_dataset if eval_dataset is None else eval_dataset
        settings, saved = self._settings() | _eval_settings(table), self._model.saved()
        start, names = time.monotonic(), self.reward_func_names
        if saved:
            kept = ("task.", "eval.", "curriculum.", "algorithm.advantage")
            overrides = {key: value for key, value in settings.items() if key.startswith(kept)}
            result = api.evaluate(saved.run.path, overrides=overrides)
        else:
            result = api.evaluate(settings)
        rollouts = result.stages[-1].rollouts
        metrics = trl_metrics(result.metrics | self._logged.take("eval"), rollouts, "eval", names)
        if isinstance(table, Mapping):
            metrics |= set_metrics(rollouts, names)
        metrics["eval_runtime"] = time.monotonic() - start
        self.state.log_history.append(metrics | {"step": self.state.global_step})
        return metrics

    def save_model(self, output_dir: Any = None) -> None:
        """Writes the model or adapter, its tokenizer and a model card, as `ramet export` does."""
        if not self.is_world_process_zero():
            return
        saved, path = self._trained(), Path(output_dir or self.args.output_dir)
        with Display().showing():
            export_policy(saved, path, merge=False, dtype="fp32")
        if self.args.push_to_hub and saved != self._pushed:
            self.push_to_hub()

    def push_to_hub(
        self,
        commit_message: str | None = None,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Uploads the model as `ramet export --push-to-hub` does, and returns the commit.

        It always waits for the upload. The card is ramet's own, so `card` is not used.
        """
        if not self.is_world_process_zero():
            return None
        saved, revision = self._trained(), revision or self.args.hub_revision
        repository = self._open_repository(token, private=private)
        with Display().showing():
            commit = repository.push(saved, message=commit_message, revision=revision)
        self._pushed = saved
        return commit

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Does nothing, since `save_model` and `push_to_hub` write the card."""

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Prints them."""
        if self.is_world_process_zero():
            lines = (f"  {name} = {value}" for name, value in sorted(metrics.items()))
            show("\n".join([f"The {split} metrics:", *lines]))

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Writes `SPLIT_results.json` in `output_dir`, and adds them to `all_results.json`."""
        self._write_json(f"{split}_results.json", metrics)
        if combined:
            file = Path(self.args.output_dir, "all_results.json")
            earlier = json.loads(file.read_bytes()) if file.is_file() else {}
            self._write_json(file.name, {**earlier, **metrics})

    def save_state(self) -> None:
        """Writes `state` as `trainer_state.json` in `output_dir`."""
        self._write_json(STATE_FILE, asdict(self.state))

    def end(self) -> None:
        """Does nothing, since `train` closes its loggers and its process group."""

    def _config(self) -> GRPOConfig:
        """A script may change `args` at any time."""
        return read_config(self.args)

    def _trained(self) -> SavedPolicy:
        if (saved := self._model.saved()) is None:
            raise UsageError("There is no trained model yet. Call train first.")
        return saved

    def _open_repository(
        self, token: str | None = None, *, private: bool | None = None
    ) -> Repository:
        args = self.args
        self._repository = open_repository(
            args.hub_model_id or Path(args.output_dir).absolute().name,
            private=(args.hub_private_repo if private is None else private) is not False,
            token=token or args.hub_token,
        )
        return self._repository

    def _write_json(self, name: str, values: Mapping[str, Any]) -> None:
        if self.is_world_process_zero():
            with writing_into(Path(self.args.output_dir), is_large=False) as scratch:
                (scratch / name).write_text(json.dumps(values, indent=2), encoding="utf-8")

    def _settings(self, resumed: RunFolder | None = None) -> dict[str, Any]:
        """The objects are among them, under the settings that they stand for."""
        args, names = self._config(), self.reward_func_names
        given = args.reward_weights or [1.0] * len(names)
        if len(given) != len(names):
            raise UsageError(f"There are {len(given)} reward_weights for {len(names)} rewards.")
        weights = dict(zip(["score"] if len(names) == 1 else names, map(float, given), strict=True))
        advantage = partial(
            parts.trl_advantages,
            weights=weights | {ENVIRONMENT: 1.0},
            scale=chosen(args, "scale_rewards"),
            decoupled=args.multi_objective_aggregation == "normalize_then_sum",
            by_sequence=chosen(args, "loss_type") != "tokens",
        )
        first_row: Mapping[str, Any] = next(table_rows(self.train_dataset), {})
        is_chat = isinstance(first_row.get("prompt"), list)
        arithmetic = batches(args).updates, steps_an_epoch(args, len(self.train_dataset))
        settings = {
            **self._model.settings(resumed),
            "task.name": parts.PromptColumn,
            "task.train": self.train_dataset,
            "task.reward": [
                parts.TrlReward(f, *arithmetic, self._logged) for f in self.reward_funcs
            ],
            "task.weights": weights,
            "task.frame": "chat" if is_chat else "raw",
            "task.completions": "messages" if is_chat else "text",
            "algorithm.advantage": advantage,
            "curriculum.sampler": "" if args.shuffle_dataset else parts.InOrder,
        }
        if self.processing_class is not None:
            settings["tokenizer"] = self.processing_class
        if (episodes := episode_settings(args, *self._episodes)) and not is_chat:
            raise UsageError("Tools and environments need each `prompt` to be a list of messages.")
        return translate(args, len(self.train_dataset)) | episodes | settings

    def _has_pictures(self) -> bool:
        held_out = (
            self.eval_dataset.values()
            if isinstance(self.eval_dataset, Mapping)
            else [self.eval_dataset]
        )
        tables = (table for table in (self.train_dataset, *held_out) if isinstance(table, Sized))
        rows = (row for table in tables for row in islice(table_rows(table), 1000))
        return any(map(PictureReader(TaskConfig()).has_pictures, rows))

    def _table(self, dataset: Any) -> Any:
        """Of a stream, the rows that the run will use. An environment can do without any."""
        if dataset is None:
            dataset = repeat({"prompt": [{"role": "user", "content": ""}]})
        if not isinstance(dataset, Sized) and hasattr(dataset, "__iter__"):
            if self.args.max_steps <= 0:
                raise UsageError(
                    "Without a train_dataset that has a length, max_steps has to be set."
                )
            dataset = list(islice(dataset, self.args.max_steps * batches(self._config()).prompts))
        check_table(dataset, "train_dataset")
        return dataset

    def _reward_objects(self, rewards: Any, tokenizers: Any) -> list[Any]:
        if not isinstance(rewards, list | tuple):
            rewards = [] if rewards is None else [rewards]
        if not isinstance(tokenizers, list):
            tokenizers = [None] * len(rewards) if tokenizers is None else [tokenizers]
        if len(tokenizers) != len(rewards):
            raise UsageError("reward_processing_classes needs an entry, or None, for each reward.")
        args = self._config()
        wrap = partial(
            RewardModel,
            device=chosen(args, "use_cpu"),
            trusted=args.trust_remote_code,
            template_args=chosen(args, "chat_template_kwargs"),
        )
        return [
            wrap(reward, tokenizer)
            if isinstance(reward, str) or hasattr(reward, "save_pretrained")
            else reward
            for reward, tokenizer in zip(rewards, tokenizers, strict=True)
        ]

    def _new_state(self) -> TrainerState:
        return TrainerState(
            is_world_process_zero=self.accelerator.is_main_process,
            is_local_process_zero=self.accelerator.is_local_main_process,
        )


def _eval_settings(table: Any) -> dict[str, Any]:
    if table is None:
        raise UsageError("There is nothing to evaluate on. Give an eval_dataset.")
    if not isinstance(table, Mapping):
        check_table(table, "eval_dataset")
        return {"task.eval": table, "eval.problems": max(1, len(table))}
    rows = []
    for name, member in table.items():
        check_table(member, f"eval_dataset[{name!r}]")
        rows += [{**row, parts.SET_COLUMN: str(name)} for row in table_rows(member)]
    return _eval_settings(rows)

"""TRL's `GRPOTrainer`. It has no loop of its own: it calls `ramet.train`."""

import logging
import os
import re
import time
from collections.abc import Mapping, Sequence, Sized
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ramet import api
from ramet.data.tables import check_table, table_rows
from ramet.deploy.export import check_destination, export_policy, load_trained_model
from ramet.errors import UsageError
from ramet.execution.user_code import short_name
from ramet.launch.process import torchrun_env
from ramet.metrics.console import Display
from ramet.models.loading import NO_LORA, read_model_info
from ramet.models.reward_model import RewardModel
from ramet.models.saving import load_into, load_stock_model
from ramet.report.result import Result
from ramet.rewards.verdicts import ENVIRONMENT
from ramet.runs.checkpoint import Checkpoints
from ramet.runs.folder import RunFolder
from ramet.runs.lineage import remember
from ramet.runs.policies import SavedPolicy, find_policy
from ramet.trainer.objects import name_objects
from ramet.trl import parts
from ramet.trl.config import (
    GRPOConfig,
    batches,
    chosen,
    episode_settings,
    ignored,
    steps_an_epoch,
    translate,
    trusts_model,
)
from ramet.trl.logs import StateKeeper, TrainerState, check_trainer_callback, trl_metrics

log = logging.getLogger(__name__)

NOT_OVERRIDABLE = re.compile(
    r"_?(compute_loss|training_step|prediction_step|log|create_\w+|get_\w+|prepare_inputs|"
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
        args: A `GRPOConfig`.
        train_dataset: Rows with a `prompt`, which is text or a conversation.
        eval_dataset: The same, for `evaluate` and `eval_strategy`.
        processing_class: A tokenizer, in place of the model's own.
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
        args: GRPOConfig | None = None,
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
        if args is not None and not isinstance(args, GRPOConfig):
            raise UsageError("args is not ramet's GRPOConfig. Import that from ramet.trl too.")
        self._given = os.fspath(model) if isinstance(model, str | os.PathLike) else model
        self._name = name = self._given if isinstance(self._given, str) else model.name_or_path
        self.args = args or GRPOConfig(f"{Path(name).name}-GRPO")
        self._episodes = tools, environment_factory
        self.train_dataset, self.eval_dataset = self._table(train_dataset), eval_dataset
        self.processing_class, self.state = processing_class, self._new_state()
        self.result: Result | None = None
        """ramet's `Result` of the last `train`."""
        self._callbacks: list[Any] = []
        for callback in callbacks or ():
            self.add_callback(callback)
        self._run: RunFolder | None = None
        self._loaded: Any = None
        self._rewards = self._reward_objects(reward_funcs, reward_processing_classes)
        named, _ = name_objects(None, {"task.reward": self._rewards})
        self._reward_names = [short_name(spec) for spec in named.task.reward]
        with Display().showing():
            self._adapter = parts.model_settings(
                self.args, self._given, peft_config, quantization_config
            )
            self._settings()  # So that a mistake is reported now.
            if names := ", ".join(ignored(self.args)):
                log.info("These concern only TRL's machinery, and are ignored: %s.", names)
        if processing_class is None and name:
            self.processing_class = read_model_info(name, trusted=trusts_model(self.args)).tokenizer

    def __init_subclass__(cls) -> None:
        if name := next(filter(NOT_OVERRIDABLE.fullmatch, vars(cls)), None):
            raise UsageError(
                f"{cls.__name__} overrides {name}, which ramet never calls. Give ramet.train an "
                "advantage, a loss or a callback of your own."
            )

    @property
    def model(self) -> Any:
        """The model, with its trained weights after `train`.

        One that was given by name is loaded on the CPU when it is first asked for. Before `train`,
        that model is then the one that is trained, so a change to it counts.
        """
        if isinstance(self._given, str) and (saved := self._saved()):
            self._loaded = self._loaded or load_trained_model(saved)
            return self._loaded
        if isinstance(self._given, str):
            self._given = load_stock_model(
                self._given, NO_LORA, None, trusted=trusts_model(self.args)
            )
        return self._given

    def is_world_process_zero(self) -> bool:
        """Whether this is the process that logs and saves."""
        return self.state.is_world_process_zero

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
        args, start, rows = self.args, time.monotonic(), len(self.train_dataset)
        resumed = self._find_run(resume_from_checkpoint or args.resume_from_checkpoint)
        if not resumed:  # So that `save_model` is not refused only after the training.
            check_destination(Path(args.output_dir), self._name)
        run = resumed or RunFolder(Path(args.output_dir, f"run-{max(self._runs(), default=0) + 1}"))
        settings = self._settings() | {"out": run.path}
        if settings["eval.every"]:
            settings |= self._eval_settings(self.eval_dataset)
        if resumed and not isinstance(self._given, str):  # An earlier `train` may have changed it.
            settings["model"] = run.config().model
        elif saved := self._saved():  # As in TRL, a second run goes on from the first's weights.
            settings["model"] = saved.model or self.model
        self.state = self._new_state()
        theirs = [callback for callback in self._callbacks if hasattr(callback, "on_init_end")]
        keeper = StateKeeper(args, self.state, theirs, self._reward_names, rows)
        callbacks = [keeper, *(callback for callback in self._callbacks if callback not in theirs)]
        try:
            self.result = api.train(settings, callbacks=callbacks, accept_changes=accept_changes)
            if not self.state.max_steps:  # The run was over already.
                keeper.catch_up(self.result.history)
        finally:
            if self.state.global_step:
                self._take_weights(run)
        losses = [row["train/loss"] for row in self.result.history if "train/loss" in row]
        metrics = {
            "train_runtime": time.monotonic() - start,
            "train_loss": fmean(losses or [0.0]),
            "epoch": self.state.epoch,
        }
        self.state.log_history.append(metrics | {"step": self.state.global_step})
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def evaluate(self, eval_dataset: Any = None) -> dict[str, float]:
        """The rewards under TRL's names, such as `eval_reward`, and pass@k as `eval_pass@K`."""
        if not self.state.is_world_process_zero:
            return {}
        table = self.eval_dataset if eval_dataset is None else eval_dataset
        settings, saved = self._settings() | self._eval_settings(table), self._saved()
        if saved:
            kept = ("task.", "eval.", "curriculum.", "algorithm.advantage")
            overrides = {key: value for key, value in settings.items() if key.startswith(kept)}
            result = api.evaluate(saved.run.path, overrides=overrides)
        else:
            result = api.evaluate(settings)
        metrics = trl_metrics(result.metrics, "eval", self._reward_names)
        self.state.log_history.append(metrics | {"step": self.state.global_step})
        return metrics

    def save_model(self, output_dir: Any = None) -> None:
        """Writes the model or adapter, its tokenizer and a model card, as `ramet export` does."""
        if not self.state.is_world_process_zero:
            return
        if (saved := self._saved()) is None:
            raise UsageError("There is no trained model to save. Call train first.")
        path = Path(output_dir or self.args.output_dir)
        with Display().showing():
            export_policy(saved, path, merge=False, dtype="fp32")

    def _settings(self) -> dict[str, Any]:
        """The objects are among them, under the settings that they stand for."""
        args, names = self.args, self._reward_names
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
            "model": self._given,
            "task.name": parts.PromptColumn,
            "task.train": self.train_dataset,
            "task.reward": [parts.TrlReward(reward, *arithmetic) for reward in self._rewards],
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
        return translate(args, len(self.train_dataset)) | self._adapter | episodes | settings

    def _eval_settings(self, table: Any) -> dict[str, Any]:
        if table is None:
            raise UsageError("There is nothing to evaluate on. Give an eval_dataset.")
        check_table(table, "eval_dataset")
        return {"task.eval": table, "eval.problems": max(1, len(table))}

    def _table(self, dataset: Any) -> Any:
        """Of a stream, the rows that the run will use. An environment can do without any."""
        if dataset is None:
            dataset = repeat({"prompt": [{"role": "user", "content": ""}]})
        if not isinstance(dataset, Sized) and hasattr(dataset, "__iter__"):
            if self.args.max_steps <= 0:
                raise UsageError(
                    "Without a train_dataset that has a length, max_steps has to be set."
                )
            dataset = list(islice(dataset, self.args.max_steps * batches(self.args).prompts))
        check_table(dataset, "train_dataset")
        return dataset

    def _reward_objects(self, rewards: Any, tokenizers: Any) -> list[Any]:
        if not isinstance(rewards, list | tuple):
            rewards = [] if rewards is None else [rewards]
        if not isinstance(tokenizers, list):
            tokenizers = [None] * len(rewards) if tokenizers is None else [tokenizers]
        if len(tokenizers) != len(rewards):
            raise UsageError("reward_processing_classes needs an entry, or None, for each reward.")
        wrap = partial(
            RewardModel,
            device=chosen(self.args, "use_cpu"),
            trusted=self.args.trust_remote_code,
            template_args=self.args.chat_template_kwargs,
        )
        return [
            wrap(reward, tokenizer)
            if isinstance(reward, str) or hasattr(reward, "save_pretrained")
            else reward
            for reward, tokenizer in zip(rewards, tokenizers, strict=True)
        ]

    def _new_state(self) -> TrainerState:
        env = torchrun_env()
        return TrainerState(
            is_world_process_zero=env is None or env.rank == 0,
            is_local_process_zero=env is None or env.local_rank == 0,
        )

    def _runs(self) -> dict[int, RunFolder]:
        paths = Path(self.args.output_dir).glob("run-*")
        return {int(path.name[4:]): RunFolder(path) for path in paths if path.name[4:].isdecimal()}

    def _find_run(self, checkpoint: Any) -> RunFolder | None:
        """For True, a run folder, one of its checkpoints, or TRL's `output_dir/checkpoint-N`."""
        if not checkpoint:
            return None
        path, runs = Path(self.args.output_dir if checkpoint is True else checkpoint), self._runs()
        if (path / "trainer_state.json").is_file():
            raise UsageError(
                f"{path} is TRL's own checkpoint. To go on from it, give it as `model`."
            )
        inside = (place for place in (path, path.parent.parent) if (place / "run.json").is_file())
        named = re.fullmatch(r"(checkpoint|step)-(\d+)", path.name)
        folder = path.parent if named else path
        in_output = folder.resolve() == Path(self.args.output_dir).resolve()
        run = next(map(RunFolder, inside), runs[max(runs)] if runs and in_output else None)
        if run is None:
            raise UsageError(f"There is no run to resume in {path}.")
        newest = Checkpoints(run.checkpoints, 1).find(None)[0].step
        newest *= batches(self.args).updates if named and named[1] == "checkpoint" else 1
        if named and int(named[2]) != newest:
            raise UsageError(f"A run resumes from its newest checkpoint, {named[1]}-{newest}.")
        return run

    def _saved(self) -> SavedPolicy | None:
        return find_policy(self._run) if self._run else None

    def _take_weights(self, run: RunFolder) -> None:
        """As in TRL, a model that was given in memory ends up trained, after an interrupt too."""
        try:
            saved = find_policy(run)
        except UsageError:  # The run has failed before its first checkpoint.
            return
        self._run, self._loaded = run, None
        if not isinstance(self._given, str):
            self._given = load_into(self._given, load_trained_model(saved))
            remember(self._given, run)

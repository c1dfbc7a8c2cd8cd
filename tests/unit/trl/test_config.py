"""`GRPOConfig` as a dataclass, beside TRL's own."""

from dataclasses import MISSING, dataclass, fields

import pytest
import trl

import ramet
from ramet.execution.fingerprint import fingerprint
from ramet.trl import GRPOConfig
from ramet.trl.arguments import DEFAULTS
from ramet.trl.config import read_config, translate

FLAGS = """
    --output_dir out --use_cpu --bf16 false --gradient_checkpointing false --max_steps 8
    --reward_weights 1 0.5 --chat_template_kwargs {"enable_thinking":false} --min_p 0.1
    --lr_scheduler_type polynomial --lr_scheduler_kwargs {"power":2} --warmup_steps 0.25
    --steps_per_generation 2 --no_shuffle_dataset --report_to tensorboard --ddp_timeout 5
"""


def test_every_argument_has_trls_default():
    theirs = {f.name: f.default for f in fields(trl.GRPOConfig) if f.default is not MISSING}
    assert {name for name in theirs if DEFAULTS[name] != theirs[name]} == {"output_dir"}


def test_flags_give_the_same_settings_through_either_class():
    ours, theirs = (
        translate(read_config(*trl.TrlParser(kind).parse_args_and_config(FLAGS.split())), 8)
        for kind in (GRPOConfig, trl.GRPOConfig)
    )
    assert ours == theirs
    assert ours["task.template_args"] == {"enable_thinking": False}
    assert (ours["optim.warmup"], ours["optim.minibatches"], ours["log.to"]) == (
        2,
        2,
        ["tensorboard"],
    )


def test_a_later_change_and_another_trainers_config_are_checked():
    args = GRPOConfig()
    args.repetition_penalty = 1.2
    with pytest.raises(ramet.UsageError, match="would change the result"):
        read_config(args)
    with pytest.raises(ramet.UsageError, match="args is a RLOOConfig"):
        read_config(trl.RLOOConfig(use_cpu=True, bf16=False))


def test_an_argument_of_another_release_of_trl_is_not_dropped():
    namespace = {"__module__": "trl.next", "__annotations__": {"novelty": int}, "novelty": 0}
    kind = dataclass(type("GRPOConfig", (), namespace))
    assert read_config(kind()).num_generations == 8
    with pytest.raises(ramet.UsageError, match="sets novelty"):
        read_config(kind(novelty=1))


def test_the_token_is_not_shown_and_only_added_fields_count_as_a_rewards_code():
    @dataclass
    class Mine(GRPOConfig):
        bonus: int = 1

    assert "secret" not in f"{Mine(hub_token='secret')} {GRPOConfig(hub_token='secret')}"
    assert fingerprint(Mine()) == fingerprint(Mine(max_steps=5)) != fingerprint(Mine(bonus=2))


def test_the_loggers_get_the_project_and_the_name(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "outer")
    settings = translate(GRPOConfig(report_to=["wandb", "comet_ml"], run_name="mine"), 8)
    assert [settings[f"log.{key}"] for key in ("to", "project", "name")] == [
        ["wandb"],
        "outer",
        "mine",
    ]

"""A config with fields of its own, one of which makes a callback stop the run, which resumes."""

from dataclasses import dataclass, field, replace

from datasets import Dataset
from transformers import HfArgumentParser, TrainerCallback

from ramet.trl import GRPOConfig, GRPOTrainer


@dataclass
class ShiftConfig(GRPOConfig):
    last_step: int = field(default=0, metadata={"help": "The step after which time is up."})
    learning_rate: float = 1e-2

    def __post_init__(self):
        super().__post_init__()
        self.wanted_length = self.max_completion_length // 2


class EndOfShift(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == args.last_step:
            control.should_training_stop = control.should_save = True


def distance(completions, **_):
    return [-abs(len(text.strip()) - args.wanted_length) - text.count("e") for text in completions]


[args] = HfArgumentParser(ShiftConfig).parse_args_into_dataclasses()
rows = Dataset.from_dict({"prompt": ["One", "Two", "Three", "Four"]})
first = GRPOTrainer("../model", distance, args, rows, callbacks=[EndOfShift()])
assert first.train().global_step == args.last_step
assert (args.device.type, args.n_gpu, args.world_size) == ("cpu", 0, 1)
assert first.reward_funcs == [distance]
args = replace(
    args,
    resume_from_checkpoint=f"{args.output_dir}/checkpoint-{args.last_step}",
    generation_batch_size=None,
)
second = GRPOTrainer("../model", distance, args, rows)
second.train(resume_from_checkpoint=args.resume_from_checkpoint)
second.save_state()

"""The settings come from a YAML file and from flags, and there are two evaluation sets."""

from datasets import Dataset
from trl import ModelConfig, TrlParser, get_peft_config

from ramet.trl import GRPOConfig, GRPOTrainer


def sums(numbers):
    return Dataset.from_dict({"prompt": [f"{number} + 1 =" for number in numbers]})


def letters(completions, log_metric, **_):
    log_metric("group_size", 4)
    return [float(sum(map(str.isalpha, text))) for text in completions]


args, model_args = TrlParser((GRPOConfig, ModelConfig)).parse_args_and_config()
args.model_init_kwargs = {"revision": model_args.model_revision, "dtype": model_args.dtype}
trainer = GRPOTrainer(
    model=model_args.model_name_or_path,
    reward_funcs=letters,
    args=args,
    train_dataset=sums(range(6)),
    eval_dataset={"tens": sums([10, 20]), "hundreds": sums([100])},
    peft_config=get_peft_config(model_args),
)
trainable, _ = trainer.model.get_nb_trainable_parameters()
outcome = trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.log_metrics("train", outcome.metrics)
trainer.save_metrics("train", outcome.metrics | {"trainable": trainable})
trainer.save_state()
trainer.save_model(args.output_dir)
trainer.accelerator.print("The model is saved.")
trainer.end()

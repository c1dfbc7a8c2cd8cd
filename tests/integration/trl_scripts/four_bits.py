"""QLoRA on a model that the script loads in 4 bits, and whose adapter it saves by itself."""

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from ramet.trl import GRPOConfig, GRPOTrainer


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = AutoModelForCausalLM.from_pretrained(
    "../model", quantization_config=quantization, device_map="cpu"
)
args = GRPOConfig(
    "four_bits",
    max_steps=2,
    learning_rate=1e-2,
    num_generations=4,
    per_device_train_batch_size=4,
    max_completion_length=6,
    logging_steps=1,
    use_cpu=True,
    bf16=False,
    min_p=0.05,
)
trainer = GRPOTrainer(
    model,
    first_token,
    args,
    Dataset.from_dict({"prompt": ["Left", "Right"]}),
    processing_class=AutoTokenizer.from_pretrained("../model"),
    peft_config=LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.model.print_trainable_parameters()
trainer.train()
trainer.accelerator.unwrap_model(trainer.model).save_pretrained("four_bits/adapter")
trainer.save_state()

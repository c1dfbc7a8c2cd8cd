"""The usual GSM8K demo: a model in memory, a system prompt, five weighted rewards and LoRA.

python examples/trl/gsm8k_lora.py [train.jsonl]
"""

import re
import sys

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from ramet.trl import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Think inside <reasoning></reasoning>. Then put only the number inside <answer></answer>."
TAGS = ["<reasoning>", "</reasoning>", "<answer>", "</answer>"]


def as_conversation(row):
    turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["question"]}]
    return {"prompt": turns, "answer": row["answer"].rpartition("####")[2].strip()}


def replies(completions):
    return [completion[0]["content"] for completion in completions]


def last_number(text):
    numbers = re.findall(r"-?\d+", text.replace(",", ""))
    return numbers[-1] if numbers else None


def correctness(completions, answer, **kwargs):
    pairs = zip(replies(completions), answer, strict=True)
    return [float(last_number(text) == gold.replace(",", "")) for text, gold in pairs]


def has_number(completions, **kwargs):
    return [float(last_number(text) is not None) for text in replies(completions)]


def whole_format(completions, **kwargs):
    pattern = r"(?s)\s*<reasoning>.+</reasoning>\s*<answer>.+</answer>\s*"
    return [float(re.fullmatch(pattern, text) is not None) for text in replies(completions)]


def tag_count(completions, **kwargs):
    return [sum(text.count(tag) == 1 for tag in TAGS) / 4 for text in replies(completions)]


def brevity(completions, **kwargs):
    return [-len(text) / 1000 for text in replies(completions)]


if len(sys.argv) > 1:
    problems = load_dataset("json", data_files=sys.argv[1], split="train")
else:
    problems = load_dataset("openai/gsm8k", "main", split="train")

model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
args = GRPOConfig(
    output_dir="runs/trl-gsm8k",
    run_name="gsm8k-lora",
    max_steps=3,
    learning_rate=5e-5,
    lr_scheduler_type="cosine",
    adam_beta2=0.99,
    weight_decay=0.1,
    max_grad_norm=0.1,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_completion_length=64,
    reward_weights=[2.0, 0.5, 0.5, 0.5, 1.0],
    logging_steps=1,
    report_to="none",
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)
trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=[correctness, has_number, whole_format, tag_count, brevity],
    args=args,
    train_dataset=problems.map(as_conversation),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
print([entry["reward"] for entry in trainer.state.log_history if "reward" in entry])

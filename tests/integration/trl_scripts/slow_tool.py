"""An agent whose tool gives itself a time limit with a signal, as only the main thread may."""

import json
import signal
import time
from pathlib import Path

from datasets import Dataset

from ramet.trl import GRPOConfig, GRPOTrainer

results = set()


def give_up(*_):
    raise TimeoutError


def ring(office: str) -> str:
    """Rings an office.

    Args:
        office: The office's name.
    """
    earlier = signal.signal(signal.SIGALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(30)
    except TimeoutError:
        return f"Nobody answers in {office}."
    finally:
        signal.signal(signal.SIGALRM, earlier)
    return "Hello."


def answered(completions, **_):
    told = [[m["content"] for m in messages if m["role"] == "tool"] for messages in completions]
    results.update(*told)
    return [float("Hello." in texts) for texts in told]


args = GRPOConfig(
    "slow_tool",
    max_steps=1,
    num_generations=2,
    per_device_train_batch_size=2,
    max_completion_length=200,
    max_tool_calling_iterations=1,
    logging_steps=1,
    use_cpu=True,
    bf16=False,
)
rows = Dataset.from_list([{"prompt": [{"role": "user", "content": "Ring sales."}]}])
trainer = GRPOTrainer("../caller", answered, args, rows, tools=[ring])
trainer.train()
trainer.save_state()
Path("slow_tool/results.json").write_text(json.dumps(sorted(results)))

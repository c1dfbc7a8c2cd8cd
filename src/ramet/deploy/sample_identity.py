"""All that the responses of `ramet sample` depend on, by which a resume is recognised."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ramet.config import Config
from ramet.config.load import CODE, every_value, general_key
from ramet.data.sources import sha256
from ramet.data.whole import WholeData
from ramet.execution.user_code import is_code
from ramet.launch.local import ModelSetup
from ramet.runs.atomic import CHECKSUMS
from ramet.runs.provenance import FREE_SETTINGS, code_hashes, model_fingerprint
from ramet.trainer.correctness import GRADING_CODE

READ = (
    *("task.", "judge.", "lora.quantize", "seed", "precision"),
    *("rollout.max_", "rollout.truncated"),
)
"""The starts of the names of the settings that generation and grading read."""
UNREAD = (
    *("task.train", "task.eval", "task.split", "task.holdout", "task.limit", "task.weight"),
    *("task.correct", "task.threshold"),  # These apply to the stored verdicts.
    *FREE_SETTINGS,
)


def describe_sampling(
    config: Config, checkpoint: Path | None, data: WholeData, setup: ModelSetup
) -> dict[str, Any]:
    """A key with a space in it holds a hash. So files may move, if they stay the same."""
    settings = {
        key: _without_files(value) if general_key(key) in CODE else value
        for key, value in every_value(config).items()
        if general_key(key).startswith(READ) and general_key(key) not in UNREAD
    }
    sampling = {f"eval.{name}": value for name, value in asdict(config.eval_sampling()).items()}
    prompts = [setup.prompt(problem).token_ids for problem in data.problems[:16]]
    trained = checkpoint and sha256(checkpoint.parent / CHECKSUMS)
    return {
        **settings,
        **sampling,
        **({"vision.processor_args": config.vision.processor_args} if setup.info.processor else {}),
        "the model": [model_fingerprint(config.model), trained],
        "the data": [*data.hashes, len(data.problems)],
        "the prompt": hashlib.sha256(
            repr([prompts, sorted(setup.end_tokens)]).encode()
        ).hexdigest(),
        **{f"the code of {key}": sums for key, sums in code_hashes(config, GRADING_CODE).items()},
    }


def _without_files(value: str | list[str]) -> list[str]:
    specs = [value] if isinstance(value, str) else value
    return [spec.rpartition(":")[2] if is_code(spec) else spec for spec in specs]

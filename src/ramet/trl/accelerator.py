"""What a script asks of `trainer.accelerator`."""

from typing import Any

import torch

from ramet.launch.process import torchrun_env


class Accelerator:
    """Says which process this is. accelerate's own class would start a second process group."""

    def __init__(self, use_cpu: bool) -> None:
        env = torchrun_env()
        self._use_cpu = use_cpu
        self.num_processes = env.size if env else 1
        self.process_index = env.rank if env else 0
        self.local_process_index = env.local_rank if env else 0
        self.is_main_process = self.process_index == 0
        self.is_local_main_process = self.local_process_index == 0

    @property
    def device(self) -> torch.device:
        if self._use_cpu or not torch.cuda.is_available():
            return torch.device("cpu")
        return torch.device("cuda", self.local_process_index)

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)

    def unwrap_model(self, model: Any) -> Any:
        return model

    def wait_for_everyone(self) -> None:
        """Outside `train` the other processes have no work, so the first need not wait."""

    def end_training(self) -> None:
        """`train` has closed its loggers and its process group already."""

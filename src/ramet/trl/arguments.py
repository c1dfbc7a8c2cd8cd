"""Every argument of TRL's `GRPOConfig`, its default, and what ramet does with it.

These fields drive both `ramet.trl` and the migration page.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Annotated, Any, get_args

from ramet.config.run import Schedule

Table = dict[str, Any] | str | None
"""A command line gives it as JSON."""


@dataclass(frozen=True, slots=True)
class Used:
    """An argument that ramet follows."""

    setting: str = ""
    """The setting that takes its value. Without one, `translate` or the trainer reads it."""
    values: Mapping[Any, Any] | None = None
    """The only values that are supported, and what each becomes."""
    note: str = ""


@dataclass(frozen=True, slots=True)
class Refused:
    """An argument that would change the result, and that ramet lacks. Its default is accepted."""

    advice: str = ""


@dataclass(frozen=True, slots=True)
class Ignored:
    """An argument that concerns only TRL's own machinery."""


def _same(*values: Any) -> dict[Any, Any]:
    return {value: value for value in values}


_STEPS = "They count updates, as in TRL, and give `steps`."
_BATCH = "Together they give `rollout.prompts` and `optim.minibatches`."
_IMPORTANCE = "With `use_vllm`, they give `rollout.importance` and `rollout.importance_bounds`."
_PRECISION = "They give `precision`, which is `auto` if neither is set."
_HISTORY = "They fill `state.log_history`."
_COMPLETIONS = "They print a logged step's responses."
_HUB = "They mean the same as in TRL."
_AS_A_LOSS = "Write it as a loss of your own for ramet.train."
_BEST = "See the setting checkpoint.best of ramet.train."
_SCHEDULES = _same(*get_args(Schedule)) | {"constant_with_warmup": "constant"}
_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch_fused", "adamw_torch", "paged_adamw_32bit"), "fp32"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "8bit"),
}
_AVERAGES = {
    **dict.fromkeys(("dapo", "bnpo", "cispo"), "tokens"),
    "grpo": "sequences",
    "dr_grpo": "constant",
}
_SCALES = {True: "group", False: "none", **_same("group", "batch", "none")}
_STRATEGIES = _same("no", "steps", "epoch")


@dataclass(repr=False)
class Arguments:
    """The types are those that `TrlParser` needs to read a flag."""

    output_dir: Annotated[str, Used(note="It holds the run folders, `run-1` and so on.")] = (
        "trainer_output"
    )
    _: KW_ONLY
    seed: Annotated[int, Used("seed")] = 42
    max_steps: Annotated[int, Used(note=_STEPS)] = -1
    num_train_epochs: Annotated[float, Used(note=_STEPS)] = 3.0
    per_device_train_batch_size: Annotated[int, Used(note=_BATCH)] = 8
    gradient_accumulation_steps: Annotated[int, Used(note=_BATCH)] = 1
    generation_batch_size: Annotated[int | None, Used(note=_BATCH)] = None
    steps_per_generation: Annotated[int | None, Used(note=_BATCH)] = None
    num_generations: Annotated[int, Used("rollout.samples")] = 8
    num_iterations: Annotated[int, Used("optim.epochs")] = 1
    shuffle_dataset: Annotated[bool, Used(note="`False` draws the problems in their order.")] = True
    max_completion_length: Annotated[int | None, Used("rollout.max_tokens")] = 512
    max_prompt_length: Annotated[
        int | None,
        Used("rollout.max_prompt_tokens", note="A longer prompt is left out, and not truncated."),
    ] = None
    max_tool_calling_iterations: Annotated[
        int | None, Used(note="It gives `rollout.max_turns`.")
    ] = None
    temperature: Annotated[float, Used("rollout.temperature")] = 1.0
    top_p: Annotated[float, Used("rollout.top_p")] = 1.0
    top_k: Annotated[int, Used("rollout.top_k")] = 0
    min_p: Annotated[float | None, Used("rollout.min_p")] = None
    chat_template_kwargs: Annotated[Table, Used("task.template_args")] = None
    mask_truncated_completions: Annotated[
        bool, Used("rollout.truncated", {False: "grade", True: "mask"})
    ] = False
    router_aux_loss_coef: Annotated[float | None, Used("algorithm.router_loss")] = None
    use_vllm: Annotated[bool, Used("rollout.engine", {False: "auto", True: "vllm"})] = False
    vllm_importance_sampling_correction: Annotated[bool, Used(note=_IMPORTANCE)] = True
    vllm_importance_sampling_mode: Annotated[str, Used(note=_IMPORTANCE)] = "sequence_mask"
    vllm_importance_sampling_clip_min: Annotated[float | None, Used(note=_IMPORTANCE)] = None
    vllm_importance_sampling_clip_max: Annotated[float | None, Used(note=_IMPORTANCE)] = 3.0
    vllm_importance_sampling_cap: Annotated[float | None, Used(note=_IMPORTANCE)] = None
    disable_dropout: Annotated[bool, Used(note="`True` turns off `lora_dropout`.")] = False
    learning_rate: Annotated[float, Used("optim.lr")] = 1e-6
    lr_scheduler_type: Annotated[str, Used("optim.schedule", _SCHEDULES)] = "linear"
    lr_scheduler_kwargs: Annotated[Table, Used("optim.schedule_args")] = None
    warmup_steps: Annotated[float, Used(note="They give `optim.warmup`.")] = 0
    warmup_ratio: Annotated[float, Used(note="They give `optim.warmup`.")] = 0.0
    optim: Annotated[str, Used("optim.states", _OPTIMIZERS)] = "adamw_torch_fused"
    adam_beta1: Annotated[float, Used(note="They give `optim.betas`.")] = 0.9
    adam_beta2: Annotated[float, Used(note="They give `optim.betas`.")] = 0.999
    weight_decay: Annotated[float, Used("optim.weight_decay")] = 0.0
    max_grad_norm: Annotated[float, Used("optim.max_grad_norm")] = 1.0
    beta: Annotated[float, Used("algorithm.kl")] = 0.0
    use_bias_correction_kl: Annotated[
        bool, Used("algorithm.kl_estimator", {True: "k2", False: "k3"})
    ] = True
    loss_type: Annotated[
        str,
        Used("algorithm.average", _AVERAGES, note="`bnpo` only with one micro-batch per update."),
    ] = "dapo"
    importance_sampling_level: Annotated[
        str, Used("algorithm.loss", {"token": "clipped", "sequence": "sequence"})
    ] = "token"
    epsilon: Annotated[float, Used("algorithm.clip_low")] = 0.2
    epsilon_high: Annotated[float | None, Used(note="It gives `algorithm.clip_high`.")] = None
    entropy_coef: Annotated[float, Used("algorithm.entropy")] = 0.0
    reward_weights: Annotated[list[float] | None, Used(note="They give `task.weights`.")] = None
    scale_rewards: Annotated[str, Used(values=_SCALES, note="The advantage has TRL's formula.")] = (
        "group"
    )
    multi_objective_aggregation: Annotated[
        str,
        Used(
            values=_same("sum_then_normalize", "normalize_then_sum"),
            note="The advantage has TRL's formula.",
        ),
    ] = "sum_then_normalize"
    bf16: Annotated[bool | None, Used(note=_PRECISION)] = None
    fp16: Annotated[bool, Used(note=_PRECISION)] = False
    use_cpu: Annotated[bool, Used("device", {False: "auto", True: "cpu"})] = False
    gradient_checkpointing: Annotated[bool | None, Used("optim.activation_checkpointing")] = None
    activation_checkpointing: Annotated[bool | None, Used("optim.activation_checkpointing")] = None
    torch_compile: Annotated[bool, Used("rollout.compile", {False: "auto", True: True})] = False
    trust_remote_code: Annotated[bool, Used("trust_remote_code")] = False
    model_init_kwargs: Annotated[
        Table,
        Used(note="Its dtype, device and attention are ignored, and most other keys refused."),
    ] = None
    eval_strategy: Annotated[str, Used(values=_STRATEGIES, note="They give `eval.every`.")] = "no"
    eval_steps: Annotated[float | None, Used(note="They give `eval.every`.")] = None
    num_generations_eval: Annotated[int | None, Used(note="It gives `eval.samples`.")] = None
    save_strategy: Annotated[
        str, Used(values=_STRATEGIES, note="They give `checkpoint.every`.")
    ] = "steps"
    save_steps: Annotated[float, Used(note="They give `checkpoint.every`.")] = 500
    save_total_limit: Annotated[int | None, Used(note="It gives `checkpoint.keep`.")] = None
    logging_strategy: Annotated[str, Used(values=_STRATEGIES, note=_HISTORY)] = "steps"
    logging_steps: Annotated[float, Used(note=_HISTORY)] = 10
    logging_first_step: Annotated[bool, Used(note=_HISTORY)] = False
    log_completions: Annotated[bool, Used(note=_COMPLETIONS)] = False
    num_completions_to_print: Annotated[int | None, Used(note=_COMPLETIONS)] = None
    report_to: Annotated[
        list[str] | str | None, Used(note="It gives `log.to`, without what is not installed.")
    ] = "none"
    run_name: Annotated[str | None, Used(note="It gives `log.name`.")] = None
    project: Annotated[
        str, Used(note="Any other gives `log.project`, as does `WANDB_PROJECT`.")
    ] = "huggingface"
    resume_from_checkpoint: Annotated[str | None, Used(note="It is the default for `train`.")] = (
        None
    )
    push_to_hub: Annotated[bool, Used(note="`train` and `save_model` then push the model.")] = False
    hub_strategy: Annotated[
        str, Used(note="With `end`, `train` does not push. No checkpoint is ever pushed.")
    ] = "every_save"
    hub_private_repo: Annotated[
        bool | None, Used(note="A repository is private unless this is `False`.")
    ] = None
    hub_model_id: Annotated[str | None, Used(note=_HUB)] = None
    hub_revision: Annotated[str | None, Used(note=_HUB)] = None
    hub_token: Annotated[str | None, Used(note=_HUB)] = field(default=None, repr=False)

    adam_epsilon: Annotated[float, Refused()] = 1e-8
    auto_find_batch_size: Annotated[bool, Refused("ramet shrinks its micro-batches by itself.")] = (
        False
    )
    cast_lm_head_to_fp32: Annotated[
        bool, Refused("With bf16=False, every layer computes in fp32.")
    ] = False
    delta: Annotated[float | None, Refused(_AS_A_LOSS)] = None
    generation_kwargs: Annotated[Table, Refused()] = None
    ignore_data_skip: Annotated[
        bool, Refused("A resumed run goes on where it was in the data.")
    ] = False
    label_smoothing_factor: Annotated[float, Refused()] = 0.0
    load_best_model_at_end: Annotated[bool, Refused(_BEST)] = False
    metric_for_best_model: Annotated[str | None, Refused(_BEST)] = None
    neftune_noise_alpha: Annotated[float | None, Refused()] = None
    off_policy_mask_threshold: Annotated[float | None, Refused(_AS_A_LOSS)] = None
    optim_args: Annotated[str | None, Refused()] = None
    optim_target_modules: Annotated[str | None, Refused()] = None
    repetition_penalty: Annotated[float, Refused()] = 1.0
    sync_ref_model: Annotated[bool, Refused()] = False
    top_entropy_quantile: Annotated[float, Refused(_AS_A_LOSS)] = 1.0
    use_adaptive_entropy: Annotated[
        bool, Refused("ramet.train has its own, algorithm.entropy_target.")
    ] = False
    vllm_structured_outputs_regex: Annotated[str | None, Refused()] = None

    # The rest are ignored. They concern TRL's machinery, or are options of refused features.
    accelerator_config: Table = None
    activation_checkpointing_kwargs: Table = None
    average_tokens_across_devices: bool = True
    batch_eval_metrics: bool = False
    bf16_full_eval: bool = False
    cache_implementation: str | None = None
    data_seed: int | None = None
    dataloader_drop_last: bool = False
    dataloader_in_order: bool = True
    dataloader_multiprocessing_context: str | None = None
    dataloader_num_workers: int = 0
    dataloader_persistent_workers: bool = False
    dataloader_pin_memory: bool = True
    dataloader_prefetch_factor: int | None = None
    ddp_backend: str | None = None
    ddp_broadcast_buffers: bool | None = None
    ddp_bucket_cap_mb: int | None = None
    ddp_find_unused_parameters: bool | None = None
    ddp_static_graph: bool | None = None
    ddp_timeout: int = 1800
    debug: str = ""
    deepspeed: Table = None
    disable_tqdm: bool | None = None
    do_eval: bool = False
    do_predict: bool = False
    do_train: bool = False
    ds3_gather_for_generation: bool = True
    enable_jit_checkpoint: bool = False
    entropy_coef_delta: float = 0.005
    entropy_coef_max: float = 1.0
    entropy_coef_min: float = 0.0
    entropy_target: float = 0.2
    eval_accumulation_steps: int | None = None
    eval_delay: float = 0
    eval_do_concat_batches: bool = True
    eval_on_start: bool = False
    eval_use_gather_object: bool = False
    fp16_full_eval: bool = False
    fsdp: str | None = None
    fsdp_config: Table = None
    full_determinism: bool = False
    gradient_checkpointing_kwargs: Table = None
    greater_is_better: bool | None = None
    hub_always_push: bool = False
    include_for_metrics: list[str] | None = None
    include_num_input_tokens_seen: str = "no"
    label_names: list[str] | None = None
    length_column_name: str = "length"
    liger_kernel_config: Table = None
    local_rank: int = -1
    log_completions_hub_repo: str | None = None
    log_level: str = "passive"
    log_level_replica: str = "warning"
    log_multimodal: bool = True
    log_on_each_node: bool = True
    log_unique_prompts: bool = False
    logging_dir: str | None = None
    logging_nan_inf_filter: bool = True
    overwrite_output_dir: bool = False
    pad_to_multiple_of: int | str | None = "auto"
    parallelism_config: Any = None
    per_device_eval_batch_size: int = 8
    prediction_loss_only: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    remove_unused_columns: bool = False
    restore_callback_states_from_checkpoint: bool = False
    sapo_temperature_neg: float = 1.05
    sapo_temperature_pos: float = 1.0
    save_on_each_node: bool = False
    save_only_model: bool = False
    skip_memory_metrics: bool = True
    tf32: bool | None = None
    torch_compile_backend: str | None = None
    torch_compile_mode: str | None = None
    torch_empty_cache_steps: int | None = None
    trackio_bucket_id: str | None = None
    trackio_space_id: str | None = None
    trackio_static_space_id: str | None = None
    train_sampling_strategy: str = "random"
    transformers_continuous_batching_config: Table = None
    use_cache: bool = False
    use_liger_kernel: bool = False
    use_transformers_continuous_batching: bool = False
    use_transformers_paged: bool = False
    vespo_k_neg: float = 3.0
    vespo_k_pos: float = 2.0
    vespo_lambda_neg: float = 2.0
    vespo_lambda_pos: float = 3.0
    vllm_enable_sleep_mode: bool = False
    vllm_gpu_memory_utilization: float = 0.3
    vllm_group_port: int = 51216
    vllm_max_model_length: int | None = None
    vllm_mode: str = "colocate"
    vllm_model_impl: str = "vllm"
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_tensor_parallel_size: int = 1


DEFAULTS = {argument.name: argument.default for argument in fields(Arguments)}
ARGUMENTS: dict[str, Used | Refused | Ignored] = {
    argument.name: getattr(argument.type, "__metadata__", [Ignored()])[0]
    for argument in fields(Arguments)
}
TABLES = [argument.name for argument in fields(Arguments) if Table in get_args(argument.type)[:1]]
"""Those that are used or refused."""

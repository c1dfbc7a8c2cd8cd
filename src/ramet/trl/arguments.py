"""Every argument of TRL's `GRPOConfig`, its default, and what ramet does with it.

This table drives both `ramet.trl` and the migration page.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Used:
    """An argument that ramet follows."""

    default: Any
    setting: str = ""
    """The setting that takes its value. Without one, `translate` or the trainer reads it."""
    values: Mapping[Any, Any] | None = None
    """The only values that are supported, and what each becomes."""
    note: str = ""


@dataclass(frozen=True, slots=True)
class Refused:
    """An argument that would change the result, and that ramet lacks. Its default is accepted."""

    default: Any
    advice: str = ""


@dataclass(frozen=True, slots=True)
class Ignored:
    """An argument that concerns only TRL's own machinery."""

    default: Any = None


def _same(*values: Any) -> dict[Any, Any]:
    return {value: value for value in values}


_BATCH = "Together they give `rollout.prompts` and `optim.minibatches`."
_IMPORTANCE = "With `use_vllm`, they give `rollout.importance` and `rollout.importance_bounds`."
_AS_A_LOSS = "Write it as a loss of your own for ramet.train."
_SCHEDULES = _same("linear", "cosine", "constant") | {"constant_with_warmup": "constant"}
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

ARGUMENTS: dict[str, Used | Refused | Ignored] = {
    "output_dir": Used("trainer_output", note="It holds the run folders, `run-1` and so on."),
    "seed": Used(42, "seed"),
    "max_steps": Used(-1, note="They count updates, as in TRL, and give `steps`."),
    "num_train_epochs": Used(3.0, note="They count updates, as in TRL, and give `steps`."),
    "per_device_train_batch_size": Used(8, note=_BATCH),
    "gradient_accumulation_steps": Used(1, note=_BATCH),
    "generation_batch_size": Used(None, note=_BATCH),
    "steps_per_generation": Used(None, note=_BATCH),
    "num_generations": Used(8, "rollout.samples"),
    "num_iterations": Used(1, "optim.epochs"),
    "shuffle_dataset": Used(True, note="`False` draws the problems in their order."),
    "max_completion_length": Used(512, "rollout.max_tokens"),
    "max_prompt_length": Used(
        None, "rollout.max_prompt_tokens", note="A longer prompt is left out, and not truncated."
    ),
    "max_tool_calling_iterations": Used(None, note="It gives `rollout.max_turns`."),
    "temperature": Used(1.0, "rollout.temperature"),
    "top_p": Used(1.0, "rollout.top_p"),
    "top_k": Used(0, "rollout.top_k"),
    "chat_template_kwargs": Used(None, "task.template_args"),
    "mask_truncated_completions": Used(False, "rollout.truncated", {False: "grade", True: "mask"}),
    "router_aux_loss_coef": Used(None, "algorithm.router_loss"),
    "use_vllm": Used(False, "rollout.engine", {False: "auto", True: "vllm"}),
    "vllm_importance_sampling_correction": Used(True, note=_IMPORTANCE),
    "vllm_importance_sampling_mode": Used("sequence_mask", note=_IMPORTANCE),
    "vllm_importance_sampling_clip_min": Used(None, note=_IMPORTANCE),
    "vllm_importance_sampling_clip_max": Used(3.0, note=_IMPORTANCE),
    "vllm_importance_sampling_cap": Used(None, note=_IMPORTANCE),
    "disable_dropout": Used(False, note="`True` turns off `lora_dropout`."),
    "learning_rate": Used(1e-6, "optim.lr"),
    "lr_scheduler_type": Used("linear", "optim.schedule", _SCHEDULES),
    "warmup_steps": Used(0, note="They give `optim.warmup`."),
    "warmup_ratio": Used(0.0, note="They give `optim.warmup`."),
    "optim": Used("adamw_torch_fused", "optim.states", _OPTIMIZERS),
    "adam_beta1": Used(0.9, note="They give `optim.betas`."),
    "adam_beta2": Used(0.999, note="They give `optim.betas`."),
    "weight_decay": Used(0.0, "optim.weight_decay"),
    "max_grad_norm": Used(1.0, "optim.max_grad_norm"),
    "beta": Used(0.0, "algorithm.kl"),
    "use_bias_correction_kl": Used(True, "algorithm.kl_estimator", {True: "k2", False: "k3"}),
    "loss_type": Used(
        "dapo", "algorithm.average", _AVERAGES, "`bnpo` only with one micro-batch per update."
    ),
    "importance_sampling_level": Used(
        "token", "algorithm.loss", {"token": "clipped", "sequence": "sequence"}
    ),
    "epsilon": Used(0.2, "algorithm.clip_low"),
    "epsilon_high": Used(None, note="It gives `algorithm.clip_high`."),
    "entropy_coef": Used(0.0, "algorithm.entropy"),
    "reward_weights": Used(None, note="They give `task.weights`."),
    "scale_rewards": Used("group", values=_SCALES, note="The advantage has TRL's formula."),
    "multi_objective_aggregation": Used(
        "sum_then_normalize",
        values=_same("sum_then_normalize", "normalize_then_sum"),
        note="The advantage has TRL's formula.",
    ),
    "bf16": Used(None, note="They give `precision`, which is `auto` if neither is set."),
    "fp16": Used(False, note="They give `precision`, which is `auto` if neither is set."),
    "use_cpu": Used(False, "device", {False: "auto", True: "cpu"}),
    "gradient_checkpointing": Used(None, "optim.activation_checkpointing"),
    "activation_checkpointing": Used(None, "optim.activation_checkpointing"),
    "torch_compile": Used(False, "rollout.compile", {False: "auto", True: True}),
    "trust_remote_code": Used(False, "trust_remote_code"),
    "model_init_kwargs": Used(
        None, note="Its dtype, device and attention are ignored, and most other keys refused."
    ),
    "eval_strategy": Used("no", values=_STRATEGIES, note="They give `eval.every`."),
    "eval_steps": Used(None, note="They give `eval.every`."),
    "num_generations_eval": Used(None, note="It gives `eval.samples`."),
    "save_strategy": Used("steps", values=_STRATEGIES, note="They give `checkpoint.every`."),
    "save_steps": Used(500, note="They give `checkpoint.every`."),
    "save_total_limit": Used(None, note="It gives `checkpoint.keep`."),
    "logging_strategy": Used("steps", values=_STRATEGIES, note="They fill `state.log_history`."),
    "logging_steps": Used(10, note="They fill `state.log_history`."),
    "logging_first_step": Used(False, note="They fill `state.log_history`."),
    "report_to": Used("none", note="`wandb` and `tensorboard` give `log.to`."),
    "resume_from_checkpoint": Used(None, note="It is the default for `train`."),
    "adam_epsilon": Refused(1e-8),
    "auto_find_batch_size": Refused(False, "ramet shrinks its micro-batches by itself."),
    "cast_lm_head_to_fp32": Refused(False, "With bf16=False, every layer computes in fp32."),
    "delta": Refused(None, _AS_A_LOSS),
    "generation_kwargs": Refused(None),
    "ignore_data_skip": Refused(False, "A resumed run goes on where it was in the data."),
    "label_smoothing_factor": Refused(0.0),
    "load_best_model_at_end": Refused(False, "See the setting checkpoint.best of ramet.train."),
    "lr_scheduler_kwargs": Refused(None),
    "metric_for_best_model": Refused(None, "See the setting checkpoint.best of ramet.train."),
    "min_p": Refused(None),
    "neftune_noise_alpha": Refused(None),
    "off_policy_mask_threshold": Refused(None, _AS_A_LOSS),
    "optim_args": Refused(None),
    "optim_target_modules": Refused(None),
    "push_to_hub": Refused(False, "Call save_model, and upload that folder."),
    "repetition_penalty": Refused(1.0),
    "sync_ref_model": Refused(False),
    "top_entropy_quantile": Refused(1.0, _AS_A_LOSS),
    "use_adaptive_entropy": Refused(False, "ramet.train has its own, algorithm.entropy_target."),
    "vllm_structured_outputs_regex": Refused(None),
}

_MACHINERY = """
    accelerator_config activation_checkpointing_kwargs average_tokens_across_devices
    batch_eval_metrics bf16_full_eval cache_implementation data_seed dataloader_drop_last
    dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers
    dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor ddp_backend
    ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout
    debug deepspeed disable_tqdm do_eval do_predict do_train ds3_gather_for_generation
    enable_jit_checkpoint entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target
    eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_use_gather_object
    fp16_full_eval fsdp fsdp_config full_determinism gradient_checkpointing_kwargs greater_is_better
    hub_always_push hub_model_id hub_private_repo hub_revision hub_strategy hub_token
    include_for_metrics include_num_input_tokens_seen label_names length_column_name
    liger_kernel_config local_rank log_completions log_completions_hub_repo log_level
    log_level_replica log_multimodal log_on_each_node log_unique_prompts logging_dir
    logging_nan_inf_filter num_completions_to_print overwrite_output_dir pad_to_multiple_of
    parallelism_config per_device_eval_batch_size prediction_loss_only project ref_model_mixup_alpha
    ref_model_sync_steps remove_unused_columns restore_callback_states_from_checkpoint run_name
    sapo_temperature_neg sapo_temperature_pos save_on_each_node save_only_model skip_memory_metrics
    tf32 torch_compile_backend torch_compile_mode torch_empty_cache_steps trackio_bucket_id
    trackio_space_id trackio_static_space_id train_sampling_strategy
    transformers_continuous_batching_config use_cache use_liger_kernel
    use_transformers_continuous_batching use_transformers_paged vespo_k_neg vespo_k_pos
    vespo_lambda_neg vespo_lambda_pos vllm_enable_sleep_mode vllm_gpu_memory_utilization
    vllm_group_port vllm_max_model_length vllm_mode vllm_model_impl vllm_server_base_url
    vllm_server_host vllm_server_port vllm_server_timeout vllm_tensor_parallel_size
"""
"""With the options of refused features, which do nothing while those are off."""
ARGUMENTS |= dict.fromkeys(_MACHINERY.split(), Ignored())

model_name_or_path: ../model
use_peft: true
lora_r: 2
lora_target_modules: [q_proj, up_proj]
output_dir: parser
max_steps: 9
learning_rate: 1e-2
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
warmup_steps: 1
num_generations: 4
per_device_train_batch_size: 4
per_device_eval_batch_size: 4
max_completion_length: 6
eval_strategy: steps
eval_steps: 3
logging_steps: 1
log_completions: true
num_completions_to_print: 1
use_cpu: true
bf16: false
report_to: []

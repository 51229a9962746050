model: /example/base
data:
  path: /example/rows.jsonl
  split: null
  subset: null
  encoding: null
  stream: false
  rows: null
  repeat: false
  weight: 1.0
  holdout: null
  columns: {}
  transform: null
  system: null
  chat: null
  chat_template: null
  template_args: {}
  tools: null
  continue_final_message: null
  response_prefix: null
  needs_prompt: true
  max_images: 64
  max_prompt_tokens: null
  overlong: skip
eval_data:
  path: /example/rows.jsonl
  split: null
  subset: null
  encoding: null
  stream: false
  rows: null
  repeat: false
  weight: 1.0
  holdout: null
  columns: {}
  transform: null
  system: null
  chat: null
  chat_template: null
  template_args: {}
  tools: null
  continue_final_message: null
  response_prefix: null
  needs_prompt: true
  max_images: 64
  max_prompt_tokens: null
  overlong: skip
rewards:
- use: /example/rewards.py:vowels
  weight: 1.0
  name: null
  in_process: false
  on_error: stop
reward_timeout: 60.0
reward_workers: 0
episode: null
tools: []
environment: []
limits:
  turns: 32
  tokens: null
  seconds: 600.0
  at_once: 512
history: template
endpoint:
  host: 127.0.0.1
  port: 0
teacher: []
demonstrations: null
recipe: null
objective:
  advantage:
    use: group
    scale: group
  term:
    use: clipped
    epsilon: 0.2
    epsilon_high: null
    delta: null
  ratio: token
  reduction: token_mean
  old_logprobs: trainer
  kl: 0.1
  kl_in: loss
  kl_times_ratio: false
  reference_sync: null
  kimi_tau: 0.0
  teacher_weight: 1.0
  mask_truncated: false
  top_entropy: 1.0
  off_policy_mask: null
  correction: null
  log_mismatch: false
  log_entropy: false
  ratio_stop: null
  resample: null
  router_loss: 0.0
steps: 3
epochs: null
prompts_per_step: 2
updates_per_step: 1
passes: 1
group_size: 4
sampling:
  max_tokens: 6
  temperature: 1.0
  top_k: null
  top_p: 1.0
  min_p: 0.0
  repetition_penalty: 1.0
  stop: []
  ignore_eos: false
  regex: null
  json_schema: null
  thinking_budget: null
optimizer:
  name: adamw
  lr: 0.01
  schedule: constant
  warmup: 0
  hold: null
  decay: null
  min_lr_ratio: 0.0
  weight_decay: 0.0
  max_grad_norm: 1.0
  rows_power: 0.0
  follow_reward_std: false
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
lora: null
quantize: null
vision:
  train: false
  processor: {}
tokenizer: null
trust_remote_code: false
device: cpu
dtype: float32
micro_batch_tokens: 864
gradient_checkpointing: false
fast_path: true
engine:
  use: builtin
  width: null
lag: 0
parallel: ddp
offload: false
max_memory: null
seed: 0
shuffle: true
eval_every: null
eval_group_size: 1
eval_sampling: null
eval_pass:
  reward: null
  at_least: 1.0
save_every: null
keep_checkpoints: 2
log_rollouts: tokens
print_completions: 0
label: null
track: []
callbacks:
- /example/rewards.py:pause
out: /example/full

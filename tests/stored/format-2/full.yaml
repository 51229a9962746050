model: base
data: rows.jsonl
eval_data: rows.jsonl
rewards: [rewards.py:vowels]
reward_workers: 0
callbacks: [rewards.py:pause]
steps: 3
prompts_per_step: 2
group_size: 4
sampling: {max_tokens: 6}
objective: {kl: 0.1}
optimizer: {lr: 1e-2}
device: cpu
dtype: float32
log_rollouts: tokens
out: full

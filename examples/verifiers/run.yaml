# Needs the extra `verifiers`. covey train examples/verifiers/run.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: verifiers:next_number.py  # or an installed environment's id
  arguments: {taskset: {largest: 400}}
  holdout: 32
steps: 10
eval_every: 5
sampling: {max_tokens: 16}
eval_sampling: {temperature: 0}
limits: {tokens: 64}
optimizer: {lr: 2e-5}

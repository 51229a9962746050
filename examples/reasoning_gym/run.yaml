# Needs the extra `reasoning-gym`. covey train examples/reasoning_gym/run.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: reasoning-gym:chain_sum
  arguments: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 2}
  rows: 500
  holdout: 64
  system: Answer with only the number.  # the library's own asks for reasoning, which so small a model cannot do
  transform: shots.py:add_examples
steps: 12
eval_every: 4
sampling: {max_tokens: 8}
eval_sampling: {temperature: 0}
optimizer: {lr: 1e-5}

# covey train examples/reasoning/run.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: sums.csv
  holdout: 32
  system: Work it out, then give only the number.
  response_prefix: "<think>\n"  # a reasoning model opens its reasoning itself, and needs no such line
rewards: [math]
steps: 12
eval_every: 4
sampling: {max_tokens: 36, thinking_budget: 20, regex: "[0-9]{1,3}"}
eval_sampling: {temperature: 0}
optimizer: {lr: 1e-5}

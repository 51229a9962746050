# covey train examples/reasoning/run.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: sums.csv
  holdout: 32
  system: Work it out, then give the answer.
  response_prefix: "<think>\n"  # a reasoning model opens its reasoning itself, and needs no such line
rewards: [math]
steps: 12
eval_every: 4
sampling: {max_tokens: 48, thinking_budget: 20, regex: "The answer is [0-9]{2}"}
eval_sampling: {temperature: 0}
optimizer: {lr: 2e-5}

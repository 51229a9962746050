# covey train examples/guess/run.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: secrets.csv, holdout: 32, system: You play a guessing game.}
environment: game.py:Guess
steps: 15
eval_every: 5
sampling: {max_tokens: 8}
eval_sampling: {temperature: 0}
limits: {tokens: 64}
optimizer: {lr: 2e-5}

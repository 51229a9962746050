# Needs the extra `openenv`. covey train examples/openenv/run.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: "seeds:200", holdout: 32, system: You play a guessing game.}
environment: {use: openenv, app: guess_server.py:app}
steps: 15
eval_every: 5
sampling: {max_tokens: 8}
eval_sampling: {temperature: 0}
limits: {tokens: 64}
optimizer: {lr: 2e-5}

# pip install openai; covey train examples/agent/run.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: ../guess/secrets.csv, holdout: 16}
episode: agent.py:play
steps: 8
sampling: {max_tokens: 10}
eval_sampling: {temperature: 0}
limits: {tokens: 64}
optimizer: {lr: 2e-5}

# covey train examples/tools/run.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: names.csv, holdout: 16, transform: lockers.py:ask}
tools: [lockers.py:locker]
rewards: [lockers.py:found]
steps: 10
sampling: {max_tokens: 36}
eval_sampling: {temperature: 0}
limits: {turns: 2, tokens: 160}
optimizer: {lr: 2e-5}

# Edit this file or rewards.py, then run: covey train demo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: train.jsonl
eval_data: test.jsonl
rewards: [rewards.py:exact, rewards.py:fields]
steps: 12
prompts_per_step: 4
group_size: 8
sampling: {max_tokens: 40}
eval_sampling: {temperature: 0}
optimizer: {lr: 2e-5}

# A larger model scores each token that a small one samples. There is no reward. Run `python make.py` first.
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: HuggingFaceTB/SmolLM2-360M-Instruct
data: orders.jsonl
steps: 12
prompts_per_step: 16
group_size: 1
sampling: {max_tokens: 40}
optimizer: {lr: 2e-5}

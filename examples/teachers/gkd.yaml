# The small model matches the larger one's whole distribution on its own samples. Run `python make.py` first.
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: HuggingFaceTB/SmolLM2-360M-Instruct
recipe: gkd
data: orders.jsonl
steps: 12
prompts_per_step: 16
group_size: 1
sampling: {max_tokens: 40}
optimizer: {lr: 2e-5}

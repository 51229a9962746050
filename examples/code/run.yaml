# Run with: covey train examples/code/run.yaml
# This executes the model's code on your machine. The limits are NOT a security sandbox: use a throwaway container.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: train.jsonl
rewards:
  - {use: rewards.py:passes_tests, seconds: 5, memory_mb: 512, output_kb: 64}
steps: 10
prompts_per_step: 2
group_size: 8
sampling: {max_tokens: 128}
optimizer: {lr: 1e-5}

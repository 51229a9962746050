# A vision-language model learns to name a shape and its colour. Run `python make.py` first, to draw the pictures.
model: HuggingFaceTB/SmolVLM-256M-Instruct
data: train.jsonl
eval_data: test.jsonl
rewards: [rewards.py:exact, rewards.py:named]
vision:
  processor: {do_image_splitting: false}   # one tile of 64 tokens per picture, not 17
steps: 8
sampling: {max_tokens: 8}
optimizer: {lr: 1e-5}

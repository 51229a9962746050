# Nothing tells the model what a ticket looks like, so no sample earns a reward until eight demonstrations have shown it.
# Run `python make.py` first. To see plain GRPO learn nothing, add `--demonstrations null`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: tickets.jsonl
eval_data: tickets-test.jsonl
rewards: [exact]
demonstrations: {data: tickets-shown.jsonl, rows_per_update: 8, weight: 0.9, decay: 16, final_weight: 0.1}
steps: 16
prompts_per_step: 4
group_size: 4
sampling: {max_tokens: 16}
eval_sampling: {temperature: 0}
optimizer: {lr: 1e-4}

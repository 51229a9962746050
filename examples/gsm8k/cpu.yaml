# Grade-school maths on a laptop. GSM8K is OpenAI's (Cobbe et al., 2021), under the MIT licence.
model: HuggingFaceTB/SmolLM2-360M-Instruct
data: {path: openai/gsm8k, subset: main, system: Solve the problem step by step. End with the answer.}
eval_data: {path: openai/gsm8k, subset: main, rows: 64}
rewards: [math]
lora: {rank: 16}
steps: 50
prompts_per_step: 4
group_size: 8
sampling: {max_tokens: 256, temperature: 0.8}
eval_sampling: {temperature: 0}
eval_every: 25
optimizer: {lr: 1e-4}

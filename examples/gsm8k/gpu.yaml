# Grade-school maths on one GPU of 80 GB. GSM8K is OpenAI's (Cobbe et al., 2021), under the MIT licence.
model: Qwen/Qwen2.5-1.5B-Instruct
data: {path: openai/gsm8k, subset: main, system: 'Solve the problem step by step. Put the answer in \boxed{}.'}
eval_data: {path: openai/gsm8k, subset: main}
rewards: [math]
recipe: dr_grpo
epochs: 1
prompts_per_step: 32
group_size: 8
sampling: {max_tokens: 512}
eval_sampling: {temperature: 0}
eval_every: 50
optimizer: {lr: 2e-6, warmup: 10}

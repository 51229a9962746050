"""One workload under TRL. Prints a JSON line with the seconds of each step."""

import sys
import tempfile
import time

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.measure import report, wait
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, MODEL, WORKLOADS, hashed


class Stopwatch(TrainerCallback):
    """Records the seconds of each step."""

    def __init__(self):
        self.seconds = []

    def on_step_begin(self, args, state, control, **kwargs):
        self.started = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        wait()
        self.seconds.append(time.perf_counter() - self.started)


def reward(completions, **_):
    return [hashed(completion[0]["content"]) for completion in completions]


def main(name: str, dtype: str, steps: str, sampler: str) -> None:
    workload, stopwatch = WORKLOADS[name], Stopwatch()
    continuous = sampler == "continuous"
    never_stop = {
        "generate": {"min_new_tokens": workload.max_tokens},
        "continuous": {"eos_token_id": -1},
    }[sampler]
    lora = workload.lora_rank and LoraConfig(
        r=workload.lora_rank, lora_alpha=2 * workload.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            output_dir=out,
            model_init_kwargs={"dtype": dtype},
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=workload.trl_micro_batch,
            gradient_accumulation_steps=workload.prompts_per_step * GROUP_SIZE // workload.trl_micro_batch,
            num_generations=GROUP_SIZE,
            max_completion_length=workload.max_tokens,
            generation_kwargs=never_stop if workload.ignore_eos else None,
            use_transformers_continuous_batching=continuous,
            # Its default cache takes half of all memory, which would count against it.
            transformers_continuous_batching_config={"max_memory_percent": 0.06} if continuous else None,
            beta=workload.kl,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            max_steps=int(steps),
            shuffle_dataset=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            MODEL,
            peft_config=lora,
            reward_funcs=reward,
            args=config,
            train_dataset=Dataset.from_list(workload.rows(int(steps))),
            callbacks=[stopwatch],
        )
        trainer.train()
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history if "reward" in line]
    report({"step": stopwatch.seconds, "length": lengths})


if __name__ == "__main__":
    main(*sys.argv[1:])

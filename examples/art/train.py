"""An ART script with only its imports changed. It teaches SmolLM2 to answer in few words: python train.py

Run it again and it resumes; its output is in .art/.
"""

import asyncio

import covey.compat.art as art
from covey.compat.art.local import LocalBackend
from covey.compat.art.utils import iterate_dataset

THINGS = ["snow", "grass", "coal", "a lemon", "a cherry", "the sky", "milk", "a carrot"]
HELD_OUT = ["a crow", "a frog", "a banana", "blood"]


async def rollout(model: art.Model, thing: str) -> art.Trajectory:
    trajectory = art.Trajectory(messages_and_choices=[{"role": "user", "content": f"What colour is {thing}?"}])
    completion = await model.openai_client().chat.completions.create(
        model=model.get_inference_name(), messages=trajectory.messages(), max_tokens=32
    )
    choice = completion.choices[0]
    trajectory.messages_and_choices.append(choice)
    trajectory.reward = -abs(len(choice.message.content.split()) - 5) / 10
    return trajectory.finish()


async def gather(model: art.Model, things: list[str]) -> list[art.TrajectoryGroup]:
    groups = (art.TrajectoryGroup(rollout(model, thing) for _ in range(8)) for thing in things)
    return await art.gather_trajectory_groups(groups, pbar_desc=None)


async def evaluate(model: art.Model) -> None:
    groups = await gather(model, HELD_OUT)
    await model.log(groups, split="val")
    rewards = [trajectory.reward for group in groups for trajectory in group]
    print(f"step {await model.get_step()}: held-out reward {sum(rewards) / len(rewards):.2f}")


async def main() -> None:
    backend = LocalBackend()
    model = art.TrainableModel(
        name="brief",
        project="colours",
        base_model="HuggingFaceTB/SmolLM2-135M-Instruct",
        _internal_config=art.dev.InternalModelConfig(init_args=art.dev.InitArgs(max_seq_length=256)),
    )
    await model.register(backend)
    await evaluate(model)
    for batch in iterate_dataset(THINGS, groups_per_step=2, num_epochs=2, initial_step=await model.get_step()):
        groups = await gather(model, batch.items)
        result = await backend.train(model, groups, learning_rate=5e-4)
        await model.log(groups, split="train", metrics=result.metrics, step=result.step)
    await evaluate(model)
    await model.delete_checkpoints()
    await backend.close()


if __name__ == "__main__":
    asyncio.run(main())

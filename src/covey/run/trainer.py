"""Training for those who own the loop."""

import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, Self

from covey.errors import InputError, brief
from covey.records import Prompt, Trajectory, reward_of
from covey.rollout.chat.question import question_of
from covey.rollout.chat.recording import Recording
from covey.rollout.policy import Policy, recording_of
from covey.run.session import Session
from covey.run.without_data import REWARD


class Trainer:
    """Takes the keys of a run file, but none about data, rewards or evaluation. With the same `out`, it resumes.

    Closing it saves a checkpoint and the model. Leaving a `with` block closes it, and so does the end of the program,
    even by an error or SIGTERM.
    """

    def __init__(self, file: str | os.PathLike[str] | None = None, /, **keys: Any) -> None:
        self._session = Session(None if file is None else Path(file), keys)
        self._serials = count()

    @property
    def out(self) -> Path:
        return self._session.plan.folder.path

    @property
    def step(self) -> int:
        """How many have been made."""
        return self._session.done

    @property
    def base_url(self) -> str:
        """An OpenAI-compatible address of the present weights, which records nothing."""
        return self._session.endpoint.url()

    def group(self, size: int | None = None) -> list[Policy]:
        """New policies, `group_size` by default. Each records one attempt, through its `chat` or `base_url`."""
        session, run, serial = self._session, self._session.run, next(self._serials)
        keys = [(run.seed, self.step, serial, member) for member in range(run.group_size if size is None else size)]
        prompt = Prompt({"prompt": []}, (), "", serial)
        return [Policy(Recording(session.desk, run.limits, prompt, key), session.endpoint) for key in keys]

    def sample(self, prompts: Sequence[Any], size: int | None = None, **sampling: Any) -> list[list[Policy]]:
        """A group for each prompt, text or messages, whose policies have each answered it once."""
        if isinstance(prompts, str):
            raise InputError("sample takes a list of prompts.")
        questions = [question_of(self._session.run.sampling, prompt, (), sampling) for prompt in prompts]
        groups = [self.group(size) for _ in prompts]
        asked = [
            recording_of(p).ask(question) for question, group in zip(questions, groups, strict=True) for p in group
        ]
        for future in asked:
            future.result()
        return groups

    def train(self, groups: Sequence[Sequence[Policy]], **changes: Any) -> dict[str, float]:
        """Makes one step on policies whose `reward` has been set, and returns its metrics.

        `changes` hold for this step: `objective`, `optimizer` (such as its `lr`), `updates_per_step`, `passes`,
        `micro_batch_tokens`, `logits_per_pass`, and under LoRA a `reference`, which is `base` or an adapter's folder.
        """
        if not groups or not all(isinstance(group, Sequence) and group for group in groups):
            raise InputError("train takes a list of groups, each a list of policies that tried the same task.")
        trajectories = [list(map(self._trajectory, group)) for group in groups]
        if not self._session.run.teacher and all(t.rewards[REWARD] is None for group in trajectories for t in group):
            raise InputError("No policy has a reward. Set each one's `reward` first.")
        metrics = self._session.learn(trajectories, changes).result()
        self._serials = count()
        return metrics

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _trajectory(self, policy: Policy) -> Trajectory:
        if not isinstance(policy, Policy) or recording_of(policy).desk is not self._session.desk:
            raise InputError(f"{brief(policy)} is not one of this trainer's policies.")
        return recording_of(policy).trajectory({REWARD: reward_of(policy.reward)})

"""One registered model: a session, with ART's checkpoints and metrics. Every call here blocks."""

import math
import shutil
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from covey.api.trainer import Session
from covey.compat.art import plot
from covey.compat.art.config import Config
from covey.compat.art.folder import Folder
from covey.compat.art.options import Options
from covey.compat.art.tokens import Reader
from covey.compat.art.training import GRADIENT_STEPS
from covey.compat.art.trajectories import TrajectoryGroup
from covey.config.without_data import REWARD
from covey.errors import InputError, LimitReached
from covey.records import ROUNDING_TOLERANCE, Trajectory
from covey.rollout.conversation.base import Conversation

_PACK_UNIT = 2048
_NAMES = {
    "loss": "loss/train",
    "grad_norm": "loss/grad_norm",
    "learning_rate": "loss/learning_rate",
    "kl_policy_ref": "loss/kl_policy_ref",
    "tokens/trained": "data/step_trainer_tokens",
    "sampler_gap": "offpolicy/sampler_gap",
    "skipped_updates": "loss/skipped_updates",
}


class Served:
    def __init__(self, names: set[str], base_model: str, config: Config, folder: Folder) -> None:
        self._names, self._folder, self._lock = names, folder, threading.Lock()
        self.session = session = Session(None, config.run_keys(base_model, folder.path / "covey"))
        try:
            if folder.newest > session.done:
                raise InputError(
                    f"{folder.checkpoint(folder.newest)} has no training state beside it to resume from. To go on "
                    "from that adapter, give it as the base_model of a model with another name."
                )
            context = min(session.chat_context.max_model_len, config.context or session.chat_context.max_model_len)
            session.endpoint.shared = self._conversation = Conversation(
                replace(session.chat_context, max_model_len=context)
            )
            session.endpoint.defaults = {"logprobs": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
            session.endpoint.is_alias = self._is_name
            self._export()
            self.url = session.endpoint.url()
        except BaseException:
            session.close()
            raise

    def train(self, given: Sequence[TrajectoryGroup], options: Options) -> tuple[int, dict[str, float]]:
        if options.plot_tensors:
            plot.check()
        with self._lock:
            groups = self._read(given, options)
            rows = [t for group in groups for t in _unlike_the_mean(group) if t.transcripts]
            updates = _updates(rows, options)
            changes = options.changes()
            changes |= {"updates_per_step": max(updates, 1), "reference": self._reference(options)}
            if not rows:  # nothing may move the weights, not even their decay, but the step still counts
                changes["optimizer"]["lr"] = 0
                groups = groups or [[Trajectory([], [], "", "stop", rewards={REWARD: 0.0})]]
            found = self.session.learn(groups, changes, needs_logprobs=False).result()
            self._export()
            if options.plot_tensors:
                plot.draw(rows, self._folder.path / "plots" / f"{self.session.done:04d}.png")
            metrics = {new: found[old] for old, new in _NAMES.items() if old in found} if rows else {}
            known = [s.logprobs[at] for t in rows for s in t.transcripts for at in s.sampled]
            if known := [logprob for logprob in known if not math.isnan(logprob)]:
                metrics["loss/entropy"] = -fmean(known)
            return self.session.done, {"data/step_trainer_tokens": 0.0, GRADIENT_STEPS: float(updates)} | metrics

    def close(self) -> None:
        with self._lock:
            self.session.close()

    def _is_name(self, asked: str) -> bool:
        """A rollout may hold its name across an update, so earlier steps are answered too, by the newest weights."""
        name, _, step = asked.rpartition("@")
        return asked in self._names or (name in self._names and step.isdecimal() and int(step) <= self.session.done)

    def _export(self) -> None:
        final = self._folder.checkpoint(self.session.done)
        if not final.exists():
            shutil.rmtree(draft := final.with_name("draft"), ignore_errors=True)
            draft.mkdir(parents=True)
            self.session.export(draft).result()
            draft.rename(final)

    def _read(self, given: Sequence[TrajectoryGroup], options: Options) -> list[list[Trajectory]]:
        reader = Reader(self._conversation, options.allow_training_without_logprobs, REWARD)
        groups: list[list[Trajectory]] = [[] for _ in given]
        for index, group in enumerate(given):
            for member, trajectory in enumerate(group):
                try:
                    groups[index].append(reader.trajectory(trajectory))
                except (InputError, LimitReached) as error:
                    raise InputError(f"Trajectory {member} of group {index}: {error}") from None
        every = [trajectory for group in groups for trajectory in group]
        if every and not any(trajectory.transcripts for trajectory in every):
            warnings.warn(
                "Nothing is trained: no trajectory has a Choice with log-probs, sampled from this model above "
                "temperature 0. Append the choices themselves, or pass allow_training_without_logprobs=True.",
                stacklevel=1,
            )
        limit = min(options.packed_sequence_length or math.inf, self._conversation.chat_context.max_model_len)
        if long := [t for t in every if any(len(each.tokens) > limit for each in t.transcripts)]:
            warnings.warn(f"{len(long)} trajectories are longer than {limit} tokens, and not trained on.", stacklevel=1)
        for dropped in long:
            dropped.transcripts = []
        return list(filter(None, groups))

    def _reference(self, options: Options) -> str | None:
        if not options.kl_penalty_coef:
            return None
        if options.kl_ref_adapter_path or (step := options.kl_penalty_reference_step) is None:
            return options.kl_ref_adapter_path or "base"
        if step not in (steps := self._folder.steps()):
            raise InputError(f"kl_penalty_reference_step: there is no checkpoint {step}, only {steps}.")
        return str(self._folder.checkpoint(step))


def _unlike_the_mean(group: list[Trajectory]) -> list[Trajectory]:
    rewards = [trajectory.rewards[REWARD] or 0.0 for trajectory in group]
    mean, rounding = fmean(rewards), ROUNDING_TOLERANCE * max(map(abs, rewards))
    return [trajectory for trajectory, reward in zip(group, rewards, strict=True) if abs(reward - mean) > rounding]


def _updates(rows: Sequence[Trajectory], options: Options) -> int:
    """ART makes one for each packed sequence. Keeping that number keeps the meaning of a script's learning rate."""
    lengths = [len(transcript.tokens) for row in rows for transcript in row.transcripts]
    size = options.packed_sequence_length or math.ceil(max(lengths, default=1) / _PACK_UNIT) * _PACK_UNIT
    packs = room = 0
    for length in lengths:
        packs, room = (packs, room - length) if length <= room else (packs + 1, size - length)
    return min(math.ceil(packs / options.grad_accumulation_sequences), len(rows))

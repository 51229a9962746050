"""`plot_tensors`: a step's sequences as a picture."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from covey.errors import InputError
from covey.records import Trajectory

_PANELS = ("token ids", "trained tokens", "sampler's log-probs", "advantages", "weights")


def check() -> None:
    if find_spec("matplotlib") is None:
        raise InputError("plot_tensors needs matplotlib: pip install matplotlib")


def draw(trajectories: Sequence[Trajectory], file: Path) -> None:
    """A row for each sequence."""
    from matplotlib.figure import Figure  # not pyplot, which wants the main thread

    rows = [(trajectory, transcript) for trajectory in trajectories for transcript in trajectory.transcripts]
    longest = max((len(transcript.tokens) for _, transcript in rows), default=1)
    values = np.full((len(_PANELS), len(rows) or 1, longest), np.nan)
    for row, (trajectory, transcript) in enumerate(rows):
        values[:2, row, : len(transcript.tokens)] = transcript.tokens, transcript.mask
        at = transcript.sampled
        values[2, row, at] = np.array(transcript.logprobs)[at]
        values[3, row, at] = trajectory.advantage
        values[4, row, at] = 1 / len(trajectory.tokens)
    figure = Figure(figsize=(12, 2 * len(_PANELS)), layout="constrained")
    for axes, title, panel in zip(figure.subplots(len(_PANELS), sharex=True), _PANELS, values, strict=True):
        figure.colorbar(axes.imshow(panel, aspect="auto", interpolation="nearest"), ax=axes)
        axes.set(title=title, ylabel="sequence")
    figure.supxlabel("position")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file)

"""The run as it happens: a line per step and, on a terminal, a live panel beneath."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean

from rich.console import Console as RichConsole
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from covey.errors import inert
from covey.observe.terminal import duration, one_line
from covey.observe.watch import Metrics, Observer
from covey.records import Group

_PHASES = {"sample": "sampling", "reward": "scoring", "update": "updating", "eval": "evaluating"}
_LOSSES = {"teacher_kl": "teacher_kl", "demonstrations/loss": "cross-entropy"}
_SPARKS = "▁▂▃▄▅▆▇█"


class Console(Observer):
    def __init__(
        self, stderr: bool = False, quiet: bool = False, label: str | None = None, completions: int = 0
    ) -> None:
        self._prefix, self._completions = f"{label} " if label else "", completions
        self._out = RichConsole(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._step = self._steps = 0
        self._phase, self._share = "sample", 0.0
        self._recent: deque[Metrics] = deque(maxlen=40)
        self._example: tuple[str, str] | None = None
        self._last_step_at = time.monotonic()

    def say(self, text: str = "", style: str = "") -> None:
        self._out.print(Text(inert(text), style))

    def table(self, rows: Mapping[str, str]) -> None:
        width = max(map(len, rows))
        for name, text in rows.items():
            self._out.print(Text.assemble((name.ljust(width + 2), "bold"), inert(text)))

    @contextmanager
    def following(self, steps: int, done: int = 0) -> Iterator[None]:
        self._steps, self._step = steps, done
        if self._out.quiet or not self._out.is_terminal or self._out.is_dumb_terminal:
            yield
            return
        with Live(console=self._out, get_renderable=self._panel, refresh_per_second=2, transient=True):
            yield

    def progressed(self, phase: str, share: float) -> None:
        if phase in _PHASES:
            self._phase, self._share = phase, share

    def warned(self, text: str) -> None:
        self.say(f"warning: {text}", "yellow")

    def recorded(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        self._step, self._last_step_at = step, time.monotonic()
        if groups:
            best = max((t for group in groups for t in group.trajectories), key=lambda t: t.advantage)
            asked = [message["content"] for message in best.messages if message["role"] != "assistant"]
            self._example = (str(asked[-1]) if asked else "", best.completion)
        if "loss" in metrics:
            self._recent.append(metrics)
            self.say(self._step_line(metrics))
        for shown in [trajectory for group in groups for trajectory in group.trajectories][: self._completions]:
            self.say(f"  {shown.advantage:+.2f}  {one_line(shown.completion, 400)}", "dim")
        if "time/eval" in metrics:
            self.say(f"{self._label('eval')}  {scores(metrics, 'eval_')}  {metrics['time/eval']:.1f}s", "cyan")

    def _label(self, word: str) -> str:
        return f"{self._prefix}{word} {self._step:>{len(str(self._steps))}}/{self._steps}"

    def _step_line(self, metrics: Metrics) -> str:
        parts = [self._label("step"), scores(metrics)]
        if "completions/mean_length" in metrics:
            parts.append(f"length {metrics['completions/mean_length']:.0f}")
        if "resample/reward" in metrics:
            parts.insert(2, f"before resampling {metrics['resample/reward']:.3f}")
        if "num_turns" in metrics:
            parts.append(f"turns {metrics['num_turns']:.1f}")
        if "kl" in metrics:
            parts.append(f"kl {metrics['kl']:.4f}")
        parts.append(f"{metrics['time/step']:.1f}s")
        if not self._out.is_terminal:
            parts += [f"({_phase_times(metrics)})", f"{self._time_left()} left"]
        return "  ".join(parts)

    def _time_left(self) -> str:
        pace = fmean(line["time/step"] for line in list(self._recent)[-5:])
        into_step = min(time.monotonic() - self._last_step_at, pace)
        return duration(max(pace * (self._steps - self._step) - into_step, 0))

    def _panel(self) -> Panel:
        grid = Table.grid(padding=(0, 2), expand=True)
        grid.add_column(style="bold", no_wrap=True)
        grid.add_column(ratio=1)
        if self._steps:
            grid.add_row(self._label("step"), ProgressBar(self._steps, self._step))
        grid.add_row(_PHASES[self._phase], ProgressBar(1, self._share, complete_style="cyan"))
        recent = list(self._recent)
        if rewards := [line["reward"] for line in recent if "reward" in line]:
            grid.add_row("reward", Text(f"{_sparkline(rewards)} {rewards[-1]:.3f}"))
        if recent:
            grid.add_row("time", Text(f"{self._time_left()} left; last step: {_phase_times(recent[-1])}"))
        if self._example:
            grid.add_row("prompt", Text(one_line(self._example[0], 200), "dim"))
            grid.add_row("completion", Text(one_line(self._example[1], 400)))
        return Panel(grid, border_style="dim")


def scores(metrics: Metrics, prefix: str = "") -> str:
    losses = [f"{label} {metrics[prefix + key]:.3f}" for key, label in _LOSSES.items() if prefix + key in metrics]
    if "completions/from_data" in metrics and not prefix:
        losses.insert(0, f"on the data's responses, loss {metrics['loss']:.3f}")
    if f"{prefix}reward" not in metrics:
        return "  ".join(losses) or "no reward"
    start = f"{prefix}rewards/"
    each = [
        f"{key[len(start) : -5]} {value:.2f}"
        for key, value in metrics.items()
        if key.startswith(start) and key.endswith("/mean")
    ]
    reward = f"reward {metrics[f'{prefix}reward']:.3f}" + (f" ({', '.join(each)})" if len(each) > 1 else "")
    return "  ".join([reward, *losses])


def _phase_times(metrics: Metrics) -> str:
    return ", ".join(f"{phase} {metrics.get(f'time/{phase}', 0):.1f}s" for phase in ("sample", "reward", "update"))


def _sparkline(values: list[float]) -> str:
    low, span = min(values), max(values) - min(values) or 1
    return "".join(_SPARKS[round((value - low) / span * (len(_SPARKS) - 1))] for value in values)

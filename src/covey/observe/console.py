"""The run as it happens: a line per step and, on a terminal, a live panel beneath. In a notebook, only a panel."""

import sys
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

from covey.errors import printable
from covey.notices import HANDLER
from covey.observe.notebook import Display, Row, is_notebook
from covey.observe.observers import Observer
from covey.observe.text import duration, labelled, one_line
from covey.records import Group, Metrics

_PHASES = {"sample": "sampling", "reward": "scoring", "update": "updating", "eval": "evaluating"}
_LOSSES = {"teacher_kl": "teacher_kl", "demonstrations/loss": "cross-entropy"}
_SPARKS = "▁▂▃▄▅▆▇█"


class Console(Observer):
    def __init__(
        self, stderr: bool = False, quiet: bool = False, label: str | None = None, completions: int = 0
    ) -> None:
        self._prefix, self._completions = f"{label} " if label else "", completions
        file = sys.stderr if stderr else sys.stdout  # as they are now, since a reward may redirect them to read its own
        # In a notebook, rich would make each line an output of its own.
        self._out = RichConsole(
            file=file, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False
        )
        self._display: Display | None = None
        self._latest: dict[str, str] = {}  # what the display shows in place of the printed lines
        self._step = self._steps = 0
        self._phase, self._share = "sample", 0.0
        self._recent: deque[Metrics] = deque(maxlen=40)
        self._example: tuple[str, str] | None = None
        self._last_step_at = time.monotonic()

    def say(self, text: str = "", style: str = "") -> None:
        self._out.print(Text(self._printable(text), style))

    def table(self, rows: Mapping[str, str]) -> None:
        width = max(map(len, rows))
        for name, text in rows.items():
            self._out.print(Text.assemble((name.ljust(width + 2), "bold"), self._printable(text)))

    def _printable(self, text: str) -> str:
        """A model's text must not end a run whose output has a narrow encoding."""
        return printable(text).encode(self._out.encoding, "backslashreplace").decode(self._out.encoding)

    @contextmanager
    def live_panel(self, steps: int, done: int = 0) -> Iterator[None]:
        self._steps, self._step = steps, done
        if is_notebook():
            with self._displaying():
                yield
        elif self._out.quiet or not self._out.is_terminal or self._out.is_dumb_terminal:
            yield
        else:
            with Live(console=self._out, get_renderable=self._panel, refresh_per_second=2, transient=True):
                yield

    def on_progress(self, phase: str, share: float) -> None:
        if phase in _PHASES:
            self._phase, self._share = phase, share
        if self._display:
            self._display.refresh()

    @contextmanager
    def showing_warnings(self) -> Iterator[None]:
        """Shows covey's logged warnings on this console, in place of standard error."""
        former, HANDLER.show = HANDLER.show, self.warned
        try:
            yield
        finally:
            HANDLER.show = former

    def warned(self, text: str) -> None:
        self.say(f"warning: {text}", "yellow")

    def on_step(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        self._step, self._last_step_at = step, time.monotonic()
        if groups:
            best = max((t for group in groups for t in group.trajectories), key=lambda t: t.advantage)
            asked = [message["content"] for message in best.messages if message["role"] != "assistant"]
            self._example = (str(asked[-1]) if asked else "", labelled(best, 160))
        if "loss" in metrics:
            self._recent.append(metrics)
            self._log("latest", self._step_line(metrics))
        if shown := [trajectory for group in groups for trajectory in group.trajectories][: self._completions]:
            self._log(
                "samples", "\n".join(f"  {t.advantage:+.2f}  {one_line(labelled(t, 160), 400)}" for t in shown), "dim"
            )
        if "time/eval" in metrics:
            line = f"{self._label('eval')}  {scores(metrics, 'eval_')}  {metrics['time/eval']:.1f}s"
            self._log("held out" if step else "before", line, "cyan")

    def _log(self, kind: str, text: str, style: str = "") -> None:
        if self._display:
            self._latest[kind] = printable(text)
        else:
            self.say(text, style)

    @contextmanager
    def _displaying(self) -> Iterator[None]:
        if self._steps and not self._out.quiet:
            self._display = Display(lambda: [*self._rows(), *self._latest.items()])
        try:
            yield
        finally:
            if self._display:
                self._phase = ""
                self._display.draw()
            self._display = None

    def _label(self, word: str) -> str:
        return f"{self._prefix}{word} {self._step:>{len(str(self._steps))}}/{self._steps}"

    def _step_line(self, metrics: Metrics) -> str:
        parts = [self._label("step"), scores(metrics)]
        if "completions/mean_length" in metrics:
            parts.append(f"length {metrics['completions/mean_length']:.0f}")
        if "completions/reasoning_length" in metrics:
            parts.append(f"reasoning {metrics['completions/reasoning_length']:.0f}")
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
        for label, value in self._rows():
            if isinstance(value, str):
                grid.add_row(label, Text(self._printable(value), "dim" if label == "prompt" else ""))
            else:
                style = "cyan" if label in _PHASES.values() else "bar.complete"
                grid.add_row(label, ProgressBar(1, value, complete_style=style))
        return Panel(grid, border_style="dim")

    def _rows(self) -> Iterator[Row]:
        if self._steps:
            yield self._label("step"), self._step / self._steps
        if self._phase:
            yield _PHASES[self._phase], self._share
        recent = list(self._recent)
        if rewards := [line["reward"] for line in recent if "reward" in line]:
            yield "reward", f"{_sparkline(rewards)} {rewards[-1]:.3f}"
        if recent:
            left = f"{self._time_left()} left; " if self._phase else ""
            yield "time", f"{left}last step: {_phase_times(recent[-1])}"
        if self._example:
            yield "prompt", one_line(self._example[0], 200)
            yield "completion", one_line(self._example[1], 400)


def scores(metrics: Metrics, prefix: str = "") -> str:
    losses = [f"{label} {metrics[prefix + key]:.3f}" for key, label in _LOSSES.items() if prefix + key in metrics]
    if "completions/from_data" in metrics and not prefix:
        losses.insert(0, f"on the data's responses, loss {metrics['loss']:.3f}")
    if failed := metrics.get(f"{prefix}completions/failed"):
        losses.append(f"{failed:g} failed")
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

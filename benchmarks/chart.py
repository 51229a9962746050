"""The chart in `docs/performance.md`."""

from pathlib import Path

from matplotlib.figure import Figure


def draw(compared: dict[str, tuple[dict, dict]], peer: str, file: Path) -> None:
    """Saves bars of time and memory, from covey's and the peer's figures for each workload."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    titles = {"step": "Seconds per step", "memory": "Peak memory, GB"}
    for panel, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for side, (label, colour) in enumerate((("covey", "#1f6feb"), (peer, "#a0a7b0"))):
            places = [row + 0.4 * side - 0.2 for row in range(len(compared))]
            bars = panel.barh(places, [pair[side][key] for pair in compared.values()], 0.38, color=colour, label=label)
            panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set(title=title, yticks=range(len(compared)), yticklabels=list(compared), xticks=[], xmargin=0.12)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.invert_yaxis()
    panel.legend(frameon=False)
    figure.savefig(file, dpi=100)

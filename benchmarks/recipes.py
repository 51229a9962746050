"""Trains the demo task under each recipe, and draws the curves in `docs/algorithms.md`."""

import argparse
import gc
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

import covey
from covey.cli import orders
from covey.objectives.recipes import RECIPES

STEPS = 8
REWARDED = [name for name in RECIPES if name != "gkd"]


def train(recipe: str) -> list[dict[str, float]]:
    """Trains the demo task under one recipe, and returns its metrics."""
    with tempfile.TemporaryDirectory() as folder:
        file = orders.write(Path(folder))
        # Two updates per batch, since with one the ratio is 1 and most recipes coincide.
        return covey.train(
            file, recipe=recipe, steps=STEPS, updates_per_step=2, optimizer={"lr": 1e-5}, out=folder
        ).metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path(__file__).parents[1] / "docs/recipes.png")
    picture = parser.parse_args().picture
    figure = Figure(figsize=(10, 6), layout="constrained")
    *panels, spare = figure.subplots(3, 4, sharex=True, sharey=True).flat
    table = ["| Recipe | Before | After |", "|---|---|---|"]
    for panel, recipe in zip(panels, REWARDED, strict=True):
        first, *steps = train(recipe)
        gc.collect()
        before, after = (line["eval_rewards/exact/mean"] for line in (first, steps[-1]))
        sampled = [line.get("resample/reward", line["reward"]) for line in steps]
        panel.plot(range(1, STEPS + 1), sampled, label="sampled prompts, temperature 1")
        panel.plot([0, STEPS], [first["eval_reward"], steps[-1]["eval_reward"]], "o", label="held out, greedy")
        panel.set(title=recipe, ylim=(0.8, 2.05))
        panel.grid(alpha=0.3)
        table.append(f"| `{recipe}` | {before:.0%} | {after:.0%} |")
    spare.axis("off")
    spare.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    figure.supxlabel("step")
    figure.supylabel("reward (at most 2)")
    figure.savefig(picture, dpi=90)
    print("\n".join(table))


if __name__ == "__main__":
    main()

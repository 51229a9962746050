"""Defines the `covey` commands. Each imports what it needs when it runs, so that `--help` is instant."""

import io
import json
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import covey
from covey.errors import InputError, Interrupted, UserCodeError, printable
from covey.relocation import MARKER

if TYPE_CHECKING:
    from covey.config.settings import Run

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_OPEN_FLAGS = {"ignore_unknown_options": True, "allow_extra_args": True}
_USAGE = "[FILE] [--KEY VALUE ...]"
_USAGE_WITH_FOLDER = "[FILE | RUN_FOLDER] [--KEY VALUE ...]"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"covey {covey.__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train language models by reinforcement, with GRPO and its relatives."""


@app.command(context_settings=_OPEN_FLAGS, options_metavar="[--out DIR] [--KEY VALUE ...]")
def demo(context: typer.Context) -> None:
    """Train a small real model on a bundled task, and show before and after."""
    from covey.cli.demo import run_demo

    run_demo(context.args)


@app.command(context_settings=_OPEN_FLAGS, options_metavar=_USAGE_WITH_FOLDER)
def train(context: typer.Context) -> None:
    """Train a model. Given a run's folder, or the same --out again, it resumes from the last checkpoint.

    FILE may also be a config of ms-swift, TRL, Axolotl, EasyDeL or Fast-LLM. Any key of a run file is also a flag,
    and overrides the file:

    \b
      covey train run.yaml --optimizer.lr 2e-5 --prompts-per-step 8
      covey train --model ID --data train.jsonl --rewards rewards.py:exact

    --leave-out NAME ... drops those options from another tool's config, here and in check, convert, serve and swift.
    """
    from covey.api.train import run_training

    run_training(_load_run(context, launches=True))


@app.command(context_settings=_OPEN_FLAGS, options_metavar=_USAGE_WITH_FOLDER)
def check(context: typer.Context) -> None:
    """Validate a run and try a few groups: is there signal, and how long is a step? Trains nothing."""
    from covey.api.check import check

    check(_load_run(context))


@app.command("eval", context_settings=_OPEN_FLAGS, options_metavar=_USAGE_WITH_FOLDER)
def evaluate(context: typer.Context) -> None:
    """Score a model on a run's eval_data, or else its data, and print the metrics as JSON.

    Given a run's folder, it scores the run's newest weights on the rows that it held out. With --out DIR it also
    writes rows.jsonl there: each row with its pass_rate, rewards and completions.
    """
    from covey.api.evaluate import evaluate
    from covey.compat import commands
    from covey.config import flags, settings

    commands.require_run_file(flags.split(context.args)[0], "eval")
    file, overrides = flags.parse(context.args, settings.Run)
    evaluation = evaluate(file, **overrides)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(evaluation.metrics, indent=2))


@app.command()
def compare(
    before: Annotated[Path, typer.Argument(help="A folder that `covey eval --out` wrote.")],
    after: Annotated[Path, typer.Argument(help="Another, for the same rows.")],
    as_json: Annotated[bool, typer.Option("--json", help="As JSON, with every row gained and lost.")] = False,
) -> None:
    """Compare two evaluations row by row: what was gained, what was lost, and whether that is beyond noise."""
    from covey.observe.comparison import Comparison, format_summary

    summary = Comparison.read(before, after).summary()
    print(json.dumps(summary, indent=2) if as_json else printable("\n".join(format_summary(summary))))


@app.command(context_settings=_OPEN_FLAGS, options_metavar=_USAGE_WITH_FOLDER)
def score(context: typer.Context) -> None:
    """Score stored or typed completions with the present rewards, without loading the model.

    \b
      covey score runs/first                      its rollouts; --held-out, --step N, --out FILE
      covey score run.yaml --rollouts runs/first  the same, with the rewards of that file
      covey score run.yaml --row 3 --completion "42" "about 40"    --source NAME, --held-out
    """
    from covey import parts
    from covey.api.score import ScoreOptions, score
    from covey.compat import commands
    from covey.config import flags, settings
    from covey.observe.console import Console

    file, given = flags.split(context.args)
    commands.require_run_file(file, "score")
    own = [flag for flag in given if flag[0].replace("-", "_") in parts.field_types(ScoreOptions)]
    texts = [text for name, words in own if name == "completion" for text in words]  # as typed, and never YAML
    options = flags.to_settings([flag for flag in own if flag[0] != "completion"], ScoreOptions) | {"completion": texts}
    keys = flags.to_settings([flag for flag in given if flag not in own], settings.Run)
    score(file, keys, parts.build(ScoreOptions, options), Console())


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR", help="The folders of runs.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default DIR/report.html, or comparison.html for several.")
    ] = None,
) -> None:
    """Write a run's HTML report, or compare several runs."""
    from covey.observe.report.reporter import report

    print(printable(f"Wrote {report(folders, out)}"))


@app.command(context_settings=_OPEN_FLAGS, options_metavar="FILE [--data.KEY VALUE ...]")
def data(context: typer.Context) -> None:
    """Print the rows of a data file, or of a run file's data, as covey reads them: one JSON object a line."""
    from covey.cli.data import show

    show(context.args)


@app.command(context_settings=_OPEN_FLAGS, options_metavar=_USAGE_WITH_FOLDER)
def serve(context: typer.Context) -> None:
    """Serve a model behind OpenAI's chat API, on 127.0.0.1:8000 unless --host and --port say otherwise.

    It reads the model and sampling of a run file; given a run's folder, it serves its newest weights. With
    --engine vllm it starts a vLLM server that a run can sample from, and flags under `engine` are vLLM's own:

    \b
      covey serve runs/first
      covey serve run.yaml --engine vllm --engine.tensor-parallel-size 2
    """
    from covey.api import serve as serving
    from covey.compat import commands
    from covey.config import flags
    from covey.config.unpacking import with_trained_weights
    from covey.observe.console import Console

    console = Console(stderr=True)
    is_swift = context.info_name == "rollout"
    if found := commands.translate_args(context.args, serving.ServeSettings, "rollout", is_swift=is_swift):
        found.accept()
        found.print_summary(console)
        serving.serve(serving.ServeSettings.from_mapping(found.keys, found.overrides), console)
        return
    file, overrides = flags.parse(context.args, serving.ServeSettings)
    # vLLM's server replaces this process, which could then not remove an unpacked checkpoint.
    is_temporary = overrides.get("engine") in (None, "builtin")
    with with_trained_weights(file, overrides, is_temporary) as (file, overrides):
        serving.serve(serving.ServeSettings.load(file, overrides), console)


swift = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Run an ms-swift command line as it stands.")
app.add_typer(swift, name="swift")
swift.command("rlhf", context_settings=_OPEN_FLAGS, options_metavar=_USAGE, help="Train by GRPO or GKD.")(train)
swift.command("rollout", context_settings=_OPEN_FLAGS, options_metavar=_USAGE, help="Start a vLLM server.")(serve)


@app.command(context_settings=_OPEN_FLAGS, options_metavar="FILE [--OPTION VALUE ...] [--leave-out NAME ...]")
def convert(context: typer.Context) -> None:
    """Print another tool's config as a run file. No model, data or plugin is loaded."""
    from covey.compat import commands
    from covey.config.settings import Run

    print(commands.convert(context.args, Run), end="")


@app.command()
def options(
    as_json: Annotated[bool, typer.Option("--json", help="As a JSON list.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="As a page of the manual.")] = False,
) -> None:
    """List other tools' options, and what becomes of each."""
    from covey.compat import commands

    if as_json and markdown:
        raise InputError("Give --json or --markdown, not both.")
    if as_json or markdown:
        print(json.dumps(commands.option_records(), indent=1) if as_json else commands.options_markdown().rstrip())
        return
    for row in commands.option_records():
        outcome = "; ".join(filter(None, [row["maps_to"], row["note"]]))
        print(f"{row['dialect']:8} {row['option']:42} {row['status']:10} {outcome}")


@app.command()
def schema(markdown: Annotated[bool, typer.Option("--markdown", help="As a page of the manual.")] = False) -> None:
    """Print the JSON schema of a run file, for editors."""
    from covey.config import schema

    print(schema.reference().rstrip() if markdown else json.dumps(schema.schema(), indent=1))


class _Dtype(StrEnum):
    """The choices of `--dtype`."""

    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


@app.command()
def export(
    source: Annotated[Path, typer.Argument(metavar="FOLDER", help="Of a run, a checkpoint, an adapter or a model.")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    dtype: Annotated[_Dtype, typer.Option(help="16 bits can round away a small change.")] = _Dtype.float32,
    base: Annotated[str | None, typer.Option(help="The adapter's base, if it has moved.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    master_weights: Annotated[
        bool, typer.Option("--master-weights", help="Of a bfloat16 run: the optimiser's float32 weights, unrounded.")
    ] = False,
) -> None:
    """Write a plain model: merge an adapter into its base, or convert the dtype."""
    from covey.api.export import export
    from covey.observe.console import Console

    export(source, out, dtype.value, Console(), remote_code=trust_remote_code, base=base, masters=master_weights)


def _load_run(context: typer.Context, launches: bool = False) -> "Run":
    """Loads the settings from a run file, a run's folder or another tool's config, and from the flags."""
    from covey.compat import commands
    from covey.config import flags, settings

    if found := commands.translate_args(context.args, settings.Run, is_swift=context.info_name == "rlhf"):
        if launches:
            commands.relaunch_with_torchrun(found)
        return commands.load_run(found)
    file, overrides = flags.parse(context.args, settings.Run)
    if file and file.is_dir():  # a run to resume
        if not (file / MARKER).exists():
            raise InputError(f"{file} is a folder, and holds no run to resume. Name a run file.")
        file = file / "run.yaml"
    return settings.load(file, overrides)


def main() -> None:
    """Runs the command. A user's mistake exits 2, an error in their code 1, and a signal 128 plus its number."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a completion must not crash a narrow encoding
    try:
        app(prog_name="covey")
    except (InputError, FloatingPointError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
    except UserCodeError as error:
        from covey.rewards.worker import user_traceback

        print(printable(f"{error.trace or user_traceback(error.__cause__ or error)}error: {error}"), file=sys.stderr)
        sys.exit(1)
    except Interrupted as stop:
        sys.exit(128 + stop.signal)

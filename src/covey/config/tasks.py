"""What a run does with each row: building its episodes, and checking that they and its rewards fit its data."""

from dataclasses import replace

from covey.chat.started import CONTINUE, started_turn
from covey.config.settings import Run
from covey.data.rows import Rows
from covey.errors import InputError, suggest
from covey.rewards.scorer import Scorer
from covey.rollout.episodes.by_source import EpisodesBySource
from covey.rollout.episodes.environments import EnvironmentChoice
from covey.rollout.episodes.episode_fn import EpisodeFn, UserEpisode
from covey.rollout.episodes.tools import ToolLoop

_NAME_THE_SOURCE = "List it with `rewards`, or with the name of its task: {path: [{name: NAME, path: FILE}]}."
_ROWS_CHECKED = 10_000
_NOT_CONTINUED = f"{CONTINUE} is for single turns, and not for `episode`, `tools` or `environment`. Leave it out."


def build_episode_fn(run: Run) -> tuple[EpisodeFn | None, Run]:
    """What happens in the run's episodes, and the run with its data as they need it: messages and tool schemas."""
    if run.has_episodes and (run.data.continue_final_message or run.data.template_args.get(CONTINUE)):
        raise InputError(f"data.{_NOT_CONTINUED}")
    if run.has_episodes and run.data.response_prefix:
        raise InputError(f"data.{_NOT_CONTINUED.replace(CONTINUE, 'response_prefix')}")
    if run.episode or not run.has_episodes:
        return UserEpisode(run.episode) if run.episode else None, run
    if run.data.chat is False or run.data.tools:
        raise InputError("`tools` and `environment` decide data.chat and data.tools. Leave those out.")
    tools = ToolLoop(run.tools)
    episode_fn: EpisodeFn = tools
    if run.tools_by_source or any(each.for_sources for each in run.environment):
        episode_fn = EpisodesBySource(run.environment, tools, run.tools_by_source, run.sources)
    elif run.environment:
        episode_fn = EnvironmentChoice(run.environment, tools, run.sources)
    if run.is_rewarded_by_tools and not episode_fn.reward_weights:
        raise InputError("'rewards' is required, since no tool is annotated `-> covey.ToolResult` to give its own.")
    if episode_fn.reward_weights and not run.has_rewards:
        raise InputError("Beside a teacher or demonstrations, the rewards of tools count only with `rewards`. Add one.")
    return episode_fn, replace(run, data=replace(run.data, chat=True, tools=tools.schemas or None))


def check_episode_rows(episode_fn: EpisodeFn, rows: Rows) -> None:
    """Refuses a row, among the first, on which the episodes could not run."""
    for where, row in map(rows.__getitem__, range(min(len(rows), _ROWS_CHECKED))):
        try:
            if started_turn(row):
                raise InputError(_NOT_CONTINUED)
            episode_fn.check(row)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None


def check_sources_are_scored(
    run: Run, sources: list[Rows], scorers: list[Scorer], episode: EpisodeFn | None, is_training: bool
) -> None:
    """Refuses rows to which no reward applies, and a reward or an environment for a source that there is not."""
    known = {name for rows in sources for name in rows.datasets if name}
    wanted = {name for each in run.rewards for name in each.for_sources}
    wanted |= {name for each in run.environment for name in each.for_sources}
    if is_training and (unknown := sorted(wanted - known)):
        raise InputError(f"for_sources: there is no source '{unknown[0]}'. {suggest(unknown[0], known)}")
    has_only_tasks = all(each.name in wanted for each in run.data.members)
    named = wanted | {each.name for each in (run.eval_data.members if run.eval_data else ()) if each.name}
    for rows in sources if (wanted or run.tools_by_source) and not run.teacher else ():
        for name in rows.datasets:
            label = name or rows.label
            if not any(each.applies_to(name) for each in scorers) and not (episode and episode.rewards_for(name)):
                raise InputError(f"No reward applies to the rows of {label}. {_NAME_THE_SOURCE}")
            if has_only_tasks and name not in named:  # the run's own rewards alone would pass for the task's
                raise InputError(f"Each source has its own rewards, and {label} belongs to none. {_NAME_THE_SOURCE}")


def check_reward_names(run: Run, names: list[str]) -> None:
    """Refuses two rewards with one name, and a setting that names a reward which there is not."""
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two rewards are called '{repeated[0]}'. Give one a `name`.")
    resampled = run.objective.resample and run.objective.resample.reward
    for key, name in (("eval_pass.reward", run.eval_pass.reward), ("objective.resample.reward", resampled)):
        if isinstance(name, str) and name not in names:
            raise InputError(f"{key}: there is no reward '{name}'. {suggest(name, names)}")

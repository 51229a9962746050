"""ms-swift's built-in reward-model plugins."""

import re
from statistics import fmean
from typing import Any

from covey.chat.messages import content_text
from covey.compat.swift.runtime.inference import Template, TransformersEngine
from covey.compat.swift.runtime.protocol import ChatCompletionResponse, Messages, RequestConfig
from covey.compat.swift.runtime.utils import to_device
from covey.records import FailedZero, Row
from covey.rewards.replies import parse_text, without_reasoning

_SCORE = re.compile(r"Reward:\s*((?>[01]?\.\d+|[01]))(?!\w|\.\d)")
_TASK = (
    "Read the conversation, and judge whether the assistant's last reply is right, complete and to the point. "
    "Give your reasons, then close with a line such as `Reward: 0.7`, where 0 is wholly wrong and 1 wholly right."
)


class DefaultRMPlugin:
    """Gives a classifier's first logit for each row, as a tensor [rows]."""

    def __init__(self, model: Any, template: Template) -> None:
        self.model, self.template = model, template

    def __call__(self, inputs: list[Row], **_: Any) -> Any:
        batch = self.template.data_collator([self.template.encode(row) for row in inputs])
        return self.model(**to_device(batch, self.model.device)).logits[:, 0]


class GenRMPlugin(DefaultRMPlugin):
    """Asks a chat model to grade each conversation. Each stage is a method that a subclass may replace."""

    def __init__(self, model: Any, template: Template) -> None:
        super().__init__(model, template)
        self.engine = TransformersEngine(model, template=template)
        self.request_config, self.system = RequestConfig(), _TASK

    def __call__(self, inputs: list[Row], **_: Any) -> Any:
        return self.compute_rewards(self.engine.infer(self.prepare_rm_inputs(inputs), self.request_config))

    def prepare_rm_inputs(self, inputs: list[Row]) -> list[Row]:
        """Builds the judge's request for each row."""
        queries = [self.messages_to_query(without_reasoning(row["messages"])) for row in inputs]
        system = {"role": "system", "content": self.system}
        return [{"messages": [system, {"role": "user", "content": query}]} for query in queries]

    @staticmethod
    def messages_to_query(messages: Messages) -> str:
        """Writes a conversation as one text."""
        lines = [f"{m['role'].capitalize()}: {content_text(m['content'])}" for m in messages if m.get("content")]
        return "\n".join(lines)

    @staticmethod
    def extract_reward(model_output: str) -> float | None:
        """Returns the `Reward: X` in the judge's final text, or None if there is none from 0 to 1."""
        found = _SCORE.search(parse_text(model_output).text)
        return float(found[1]) if found and float(found[1]) <= 1 else None

    def compute_rewards(self, results: list[ChatCompletionResponse]) -> list[float]:
        """Returns each response's mean reward over its choices, or a failure if none has one."""
        rewards = []
        for result in results:
            finished = [choice.message.content for choice in result.choices if choice.finish_reason != "length"]
            scores = [score for score in map(self.extract_reward, finished) if score is not None]
            rewards.append(fmean(scores) if scores else FailedZero.because("the verdict was cut off or has no score"))
        return rewards


rm_plugins: dict[str, Any] = {"default": DefaultRMPlugin, "genrm": GenRMPlugin}

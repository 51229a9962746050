"""What rewards and logs read of a trajectory's replies: the reasoning apart from the final text."""

import copy
from collections.abc import Iterator

from covey.records import Message, Reply, Trajectory


class CompletionText(str):
    """A completion's text that carries its parsed reply.

    Scripts hand `completions` on to TRL's and ms-swift's rewards, which get nothing else to find the answer by.
    """

    reply: Reply


def attach_reply(text: str, reply: Reply) -> str:
    """The text, such that `parse_text` gives this reply. It stays a plain `str` where it is all final text."""
    if reply.reasoning is None and reply.text == reply.raw == text:
        return text
    made = CompletionText(text)
    made.reply = reply
    return made


def parse_text(text: str) -> Reply:
    """The reply that a text carries. Any other text, such as a dataset's solution, is split at `<think>` tags."""
    if isinstance(text, CompletionText):
        return text.reply
    reasoning, closing, answer = text.rpartition("</think>")
    if answer.lstrip().startswith("<think>"):
        return Reply("", text.replace("<think>", "").strip(), is_closed=False, raw=text)
    if closing:
        return Reply(answer.strip(), reasoning.replace("<think>", "", 1).strip(), raw=text)
    return Reply(text, raw=text)


def last_reply(trajectory: Trajectory) -> Reply:
    """The trajectory's last reply."""
    return trajectory.reply or parse_text(trajectory.completion)


def all_replies(trajectory: Trajectory) -> list[Reply]:
    """The reply of each of its turns."""
    return trajectory.replies or [last_reply(trajectory)]


def split_messages(trajectory: Trajectory) -> list[Message]:
    """The conversation, with each reply's final text as its `content` and its reasoning as `reasoning_content`."""
    messages = list(trajectory.messages)
    for at, reply in _replies_by_message(trajectory):
        if reply.reasoning is not None:
            messages[at] = messages[at] | {"content": reply.text, "reasoning_content": reply.reasoning}
    return messages


def final_messages(trajectory: Trajectory) -> list[Message]:
    """A copy of the conversation without the reasoning of its replies."""
    messages, start = messages_carrying_replies(trajectory), _first_reply(trajectory)
    return messages[:start] + without_reasoning(messages[start:])


def without_reasoning(messages: list[Message]) -> list[Message]:
    """The messages, with only the final text of the assistant's."""
    kept = [{key: value for key, value in message.items() if key != "reasoning_content"} for message in messages]
    for message in kept:
        if message.get("role") == "assistant" and isinstance(message.get("content"), str):
            message["content"] = parse_text(message["content"]).text
    return kept


def messages_carrying_replies(trajectory: Trajectory) -> list[Message]:
    """A copy of the conversation, in which each of the model's texts is whole and carries its reply."""
    messages = copy.deepcopy(trajectory.undivided_messages or trajectory.messages)
    for at, reply in _replies_by_message(trajectory):
        messages[at]["content"] = attach_reply(messages[at]["content"], reply)
    return messages


def _first_reply(trajectory: Trajectory) -> int:
    return max(len(trajectory.messages) - 1, 0) if trajectory.opening is None else trajectory.opening


def _replies_by_message(trajectory: Trajectory) -> Iterator[tuple[int, Reply]]:
    """An agent may drop, reorder or rewrite turns, so each message gets the longest reply whose words it holds."""
    start = _first_reply(trajectory)
    for at, message in enumerate(trajectory.messages[start:], start):
        content = message.get("content")
        if message.get("role") != "assistant" or not isinstance(content, str):
            continue
        if at == len(trajectory.messages) - 1 and content == trajectory.completion:
            yield at, last_reply(trajectory)
            continue
        written = f"{message.get('reasoning_content') or ''}\n{content}"
        held = [reply for reply in all_replies(trajectory) if all(part in written for part in _parts(reply))]
        longest = max(held, key=lambda reply: sum(map(len, _parts(reply))), default=None)
        yield at, longest if longest and longest.reasoning is not None else parse_text(content)


def _parts(reply: Reply) -> list[str]:
    return [*(reply.reasoning or "").split("\n\n"), reply.text]

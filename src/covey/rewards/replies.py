"""Reads a trajectory's replies for rewards and logs, with the reasoning apart from the final text."""

import copy
from collections.abc import Iterator

from covey.records import Message, Reply, Trajectory


class CompletionText(str):
    """A completion's text that carries its parsed reply.

    Scripts hand `completions` on to TRL's and ms-swift's rewards, which get nothing else to find the answer by.
    """

    reply: Reply


def attach_reply(text: str, reply: Reply) -> str:
    """Returns the text in a form for which `parse_text` gives `reply`: a plain `str` if it is all final text."""
    if reply.reasoning is None and reply.text == reply.raw == text:
        return text
    result = CompletionText(text)
    result.reply = reply
    return result


def parse_text(text: str) -> Reply:
    """Returns the reply that a text carries. Any other text, such as a dataset's solution, is split at `<think>`."""
    if isinstance(text, CompletionText):
        return text.reply
    reasoning, closing, answer = text.rpartition("</think>")
    if answer.lstrip().startswith("<think>"):
        return Reply("", text.replace("<think>", "").strip(), is_closed=False, raw=text)
    if closing:
        return Reply(answer.strip(), reasoning.replace("<think>", "", 1).strip(), raw=text)
    return Reply(text, raw=text)


def last_reply(trajectory: Trajectory) -> Reply:
    """Returns the trajectory's last reply."""
    return trajectory.reply or parse_text(trajectory.completion)


def all_replies(trajectory: Trajectory) -> list[Reply]:
    """Returns the reply of each of the trajectory's turns."""
    return trajectory.replies or [last_reply(trajectory)]


def split_messages(trajectory: Trajectory) -> list[Message]:
    """Returns the conversation with each reply's final text in `content` and its reasoning in `reasoning_content`."""
    messages = list(trajectory.messages)
    for index, reply in _replies_by_message(trajectory):
        if reply.reasoning is not None:
            messages[index] = messages[index] | {"content": reply.text, "reasoning_content": reply.reasoning}
    return messages


def final_messages(trajectory: Trajectory) -> list[Message]:
    """Returns a copy of the conversation without the reasoning of its replies."""
    messages, start = messages_carrying_replies(trajectory), _first_reply(trajectory)
    return messages[:start] + without_reasoning(messages[start:])


def without_reasoning(messages: list[Message]) -> list[Message]:
    """Returns copies of the messages, in which the assistant's hold only their final text."""
    kept = [{key: value for key, value in message.items() if key != "reasoning_content"} for message in messages]
    for message in kept:
        if message.get("role") == "assistant" and isinstance(message.get("content"), str):
            message["content"] = parse_text(message["content"]).text
    return kept


def messages_carrying_replies(trajectory: Trajectory) -> list[Message]:
    """Returns a copy of the conversation in which each of the model's texts is whole and carries its reply."""
    messages = copy.deepcopy(trajectory.undivided_messages or trajectory.messages)
    for index, reply in _replies_by_message(trajectory):
        messages[index]["content"] = attach_reply(messages[index]["content"], reply)
    return messages


def _first_reply(trajectory: Trajectory) -> int:
    return max(len(trajectory.messages) - 1, 0) if trajectory.opening is None else trajectory.opening


def _replies_by_message(trajectory: Trajectory) -> Iterator[tuple[int, Reply]]:
    """Pairs each assistant message's index with the longest reply that it contains: agents may rewrite turns."""
    start = _first_reply(trajectory)
    for index, message in enumerate(trajectory.messages[start:], start):
        content = message.get("content")
        if message.get("role") != "assistant" or not isinstance(content, str):
            continue
        if index == len(trajectory.messages) - 1 and content == trajectory.completion:
            yield index, last_reply(trajectory)
            continue
        full_text = f"{message.get('reasoning_content') or ''}\n{content}"
        matching = [reply for reply in all_replies(trajectory) if all(part in full_text for part in _parts(reply))]
        longest = max(matching, key=lambda reply: sum(map(len, _parts(reply))), default=None)
        yield index, longest if longest and longest.reasoning is not None else parse_text(content)


def _parts(reply: Reply) -> list[str]:
    return [*(reply.reasoning or "").split("\n\n"), reply.text]

"""An agent written with the `openai` client. Only its address and key come from covey."""

from openai import AsyncOpenAI

import covey


async def play(row: dict, policy: covey.Policy) -> float:
    """It is told a code, then asked for it."""
    messages = [{"role": "user", "content": f"The door code is {row['secret']}. Say OK."}]
    async with AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
        reply = await client.chat.completions.create(model=policy.model, messages=messages)
        messages += [reply.choices[0].message, {"role": "user", "content": "What was the code? Digits only."}]
        reply = await client.chat.completions.create(model=policy.model, messages=messages)
    answer = reply.choices[0].message.content
    return (str(row["secret"]) in answer) / 2 + (answer.strip() == str(row["secret"])) / 2

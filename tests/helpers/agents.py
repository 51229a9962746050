"""Episodes, tools and clients for the tests."""

import ssl
from itertools import groupby


def add(a: int, b: int = 1) -> int:
    """Adds."""
    return a + b


def call(body, tag="tool_call"):
    return f"<{tag}>{body}</{tag}>"


AGAIN = {"role": "user", "content": "again"}
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them is most of what a client costs


def openai_client(base_url, api_key="none"):
    """A blocking client that does not retry."""
    import openai

    connection = openai.DefaultHttpxClient(verify=_NO_CERTIFICATES)
    return openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0, http_client=connection)


def async_openai_client(policy):
    import openai

    connection = openai.DefaultAsyncHttpxClient(verify=_NO_CERTIFICATES)
    return openai.AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key, http_client=connection)


def anthropic_client(base_url, api_key="none"):
    import anthropic

    connection = anthropic.DefaultHttpxClient(verify=_NO_CERTIFICATES)
    return anthropic.Anthropic(base_url=base_url, api_key=api_key, max_retries=0, http_client=connection)


async def thrice(row, policy):
    messages = [*row["prompt"]]
    for _ in range(3):
        messages += [await policy.chat(messages), AGAIN]
    return len(messages[-2]["content"])


async def thrice_over_http(row, policy):
    messages = [*row["prompt"]]
    async with async_openai_client(policy) as client:
        for _ in range(3):
            reply = await client.chat.completions.create(model=policy.model, messages=messages)
            messages += [reply.choices[0].message, AGAIN]
    return len(messages[-2].content)


def turns_of(sequence):
    """The runs of sampled ids."""
    pairs = zip(sequence["mask"], sequence["tokens"], strict=True)
    return [[token for _, token in run] for sampled, run in groupby(pairs, key=lambda pair: pair[0]) if sampled]

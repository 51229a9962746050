"""The policy behind OpenAI's chat API."""

"""The policy behind OpenAI's and Anthropic's HTTP APIs."""

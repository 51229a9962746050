"""Chat templates: from messages to token ids (`template`), and from sampled ids to a parsed reply (`replies`).

No model family is coded here. How a model writes reasoning, tool calls and the end of a turn is detected by rendering
test messages with its own template. The package imports neither torch nor transformers.
"""

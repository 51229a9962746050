"""Chat templates, and parsing a reply into reasoning, text and tool calls. Needs no torch or transformers."""

"""Environments and tools from other libraries: MCP servers, OpenEnv and verifiers. Each imports its library late."""

"""An MCP server that knows who has which locker."""

import zlib

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:  # its name in version 1 of the library
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("lockers")


@server.tool()
def locker(name: str) -> int:
    """Find the number of a person's locker, from their first name."""
    return 100 + zlib.crc32(name.lower().encode()) % 900


if __name__ == "__main__":
    server.run()

"""An MCP server with state, an image, an error and a way to die. With a port, it serves HTTP."""

import asyncio
import io
import os
import sys
import time

from mcp.server.fastmcp import FastMCP, Image
from PIL import Image as Picture

server, calls = FastMCP("counter", port=int(sys.argv[1]) if sys.argv[1:] else 0), []


@server.tool()
def count(step: int) -> str:
    """Counts the calls."""
    calls.append(step)
    return f"{os.environ.get('UNIT', '')}{len(calls)}"


@server.tool()
def draw() -> Image:
    Picture.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "PNG")
    return Image(data=file.getvalue(), format="png")


@server.tool()
def hang() -> None:
    time.sleep(1000)


@server.tool()
async def die() -> str:
    await asyncio.sleep(0.5)  # over HTTP, until its reply has begun
    print("out of luck", file=sys.stderr, flush=True)
    os._exit(3)


server.run("streamable-http" if sys.argv[1:] else "stdio")

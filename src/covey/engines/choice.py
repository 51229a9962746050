"""The run file's `engine` key, which chooses among the engines' settings."""

from dataclasses import dataclass
from typing import Annotated, Any

from covey import parts
from covey.engines.builtin.engine import Builtin
from covey.engines.settings import EngineSettings
from covey.engines.vllm.colocated import Vllm
from covey.engines.vllm.connection import is_address
from covey.engines.vllm.server import Server


@dataclass(frozen=True, eq=False)
class _Choice(parts.Choice):
    """Chooses an engine by name, or `server` if it is given addresses."""

    def build(self, base: type, value: Any, where: str) -> Any:
        if not isinstance(value, base):
            value = parts.as_mapping(value, self.key)
            named = value.get(self.key)
            if isinstance(named, list | tuple) or (isinstance(named, str) and is_address(named)):
                value = value | {self.key: "server", "url": named}
            elif "url" in value and named in (None, "vllm"):
                value = value | {self.key: "server"}
        return super().build(base, value, where)


AnyEngine = Annotated[EngineSettings, _Choice({"builtin": Builtin, "vllm": Vllm, "server": Server})]

from covey.observe.diagnostics import Diagnostics

__all__ = ["Diagnostics"]

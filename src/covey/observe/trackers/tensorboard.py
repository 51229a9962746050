from covey.observe.tracking import _entry

__all__ = ["_entry"]

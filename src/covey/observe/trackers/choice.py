from covey.observe.tracking import TRACKERS

__all__ = ["TRACKERS"]

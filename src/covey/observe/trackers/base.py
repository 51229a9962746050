from covey.observe.tracking import TrackerObserver

__all__ = ["TrackerObserver"]

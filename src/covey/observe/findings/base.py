from covey.observe.findings import RunFacts

__all__ = ["RunFacts"]

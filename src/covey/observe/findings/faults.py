from covey.observe.diagnostics import reward_faults

__all__ = ["reward_faults"]

from covey.observe.tracking import Wandb

__all__ = ["Wandb"]

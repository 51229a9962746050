"""Papers, as settings of the objective. `docs/algorithms.md` gives their formulas and sources."""

from typing import Any

from covey.errors import InputError, suggest

_CLIP_HIGHER = {"epsilon": 0.2, "epsilon_high": 0.28}
_DYNAMIC = {"resample": {"rounds": 3}}

RECIPES: dict[str, dict[str, Any]] = {
    "grpo": {"reduction": "row_mean", "kl": 0.04},
    "dapo": {"term": {"use": "clipped", **_CLIP_HIGHER}, "mask_truncated": True, **_DYNAMIC},
    "dr_grpo": {"advantage": {"use": "group", "scale": "none"}, "reduction": "constant"},
    "gspo": {
        "term": {"use": "clipped", "epsilon": 3e-4, "epsilon_high": 4e-4},
        "ratio": "sequence",
        "reduction": "row_mean",
    },
    "cispo": {"term": {"use": "cispo"}},
    "sapo": {"term": {"use": "sapo"}, "reduction": "row_mean"},
    "rloo": {"advantage": {"use": "leave_one_out"}, "reduction": "constant", "kl": 0.03, "kl_in": "reward"},
    "reinforce++": {"advantage": {"use": "reinforce++"}, "kl": 0.01, "kl_in": "reward"},
    "gdpo": {"advantage": {"use": "gdpo"}},
    "fipo": {"term": {"use": "fipo", **_CLIP_HIGHER, "delta": 10.0, "safety_threshold": 10.0}, **_DYNAMIC},
    "real": {"term": {"use": "real"}, "advantage": {"use": "group", "scale": "none"}},
    "gkd": {"term": {"use": "gkd"}},
}


def get_recipe(name: object) -> dict[str, Any]:
    """Returns the keys of `objective` that a recipe sets."""
    if not isinstance(name, str) or name not in RECIPES:
        raise InputError(f"recipe: there is no '{name}'. {suggest(str(name), RECIPES)}")
    return RECIPES[name]

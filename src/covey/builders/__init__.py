"""Building the parts of a run from its plan, and connecting them."""

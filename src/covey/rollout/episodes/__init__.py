"""Episodes, which are rollouts of several turns: the user's own function, tool use and environments."""

"""What the commands and the Python interface do: train, check, evaluate, export and serve."""

"""Times covey beside TRL with colocated vLLM, and beside vLLM alone, on one GPU and on random weights."""

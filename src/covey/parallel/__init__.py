"""Several processes, started by torchrun, acting as one."""

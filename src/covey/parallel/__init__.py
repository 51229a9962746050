"""Runs on several processes under torchrun: collectives, FSDP sharding, and ending together on a failure."""

"""The networks as batched steps of the scheduler."""

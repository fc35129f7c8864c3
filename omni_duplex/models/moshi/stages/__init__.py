"""The networks as batched steps, with the memory that their sessions use."""

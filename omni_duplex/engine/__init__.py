"""Batching by deadline, paged caches, graphs and the shared decoder."""

"""Benchmarks that are clients of a running server."""

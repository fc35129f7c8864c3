"""`bench duplex`: how many real-time sessions a native duplex model holds."""

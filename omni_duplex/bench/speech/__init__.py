"""`bench speech`: latency and throughput of text to speech under load."""

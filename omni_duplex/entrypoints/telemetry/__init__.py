"""What an operator sees of the work: logs, request ids, and the times of each turn."""

"""What carries a session's events and audio."""

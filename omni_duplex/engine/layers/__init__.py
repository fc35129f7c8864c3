"""Network layers that model families share."""

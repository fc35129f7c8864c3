"""What every model needs to hold a session."""

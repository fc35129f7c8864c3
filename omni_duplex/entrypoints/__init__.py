"""The command line and the HTTP and WebSocket routes."""

"""What a conversation is: no tensors, no sockets and no model's tokens."""

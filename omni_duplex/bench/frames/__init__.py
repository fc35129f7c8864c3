"""`bench frames`: calls to a model that answers every frame."""

"""The batched steps that all sessions share."""

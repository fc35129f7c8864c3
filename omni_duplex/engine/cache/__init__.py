"""Key/value caches: paged on the device, or offloaded to the host."""

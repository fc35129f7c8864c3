"""The GA, beta and `duplex=1` dialects: client events in, server events out."""

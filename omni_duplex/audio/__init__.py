"""PCM, resampling and codecs."""

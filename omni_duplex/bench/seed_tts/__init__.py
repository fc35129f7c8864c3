"""`bench seed-tts`: how fast and how accurately a server reads text aloud."""

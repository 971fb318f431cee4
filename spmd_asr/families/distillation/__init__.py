"""A Whisper that learns from another."""

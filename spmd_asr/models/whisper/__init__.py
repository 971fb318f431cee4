"""Whisper: architecture, features, network and weights."""

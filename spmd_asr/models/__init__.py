"""Flax NNX models, and their weights in and out."""

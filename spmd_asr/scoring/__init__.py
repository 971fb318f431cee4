"""Text normalisers and error rates."""

"""`make bench`: our speed beside the peers'.

The process that times imports neither JAX nor PyTorch, so each side imports its own libraries when it starts.
"""

"""State, optimizer, step, loop and checkpoints, and the jobs that are made of them."""

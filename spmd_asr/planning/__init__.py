"""The `plan` job: the training step, compiled for a TPU pod that is not here."""

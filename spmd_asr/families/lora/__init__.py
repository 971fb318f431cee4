"""LoRA, for a model of any family."""

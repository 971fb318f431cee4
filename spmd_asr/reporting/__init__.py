"""What a run tells people: progress, metrics, summaries and the model card."""

"""The `label` job: a corpus, transcribed into a manifest and filtered."""

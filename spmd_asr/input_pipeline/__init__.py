"""Manifest -> index -> plan of global batches -> rows -> sharded arrays."""

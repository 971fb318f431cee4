"""Models that write a character or a blank for each frame: wav2vec2, XLS-R and MMS."""

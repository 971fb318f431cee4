"""wav2vec2, which is also the network of XLS-R and MMS."""

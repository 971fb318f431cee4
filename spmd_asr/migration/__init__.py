"""From the flags of NB-Whisper's Flax script to a gin file."""

"""The `spmd-asr` command: flags and gin in, an exit status out."""

"""What training would make of a corpus, found without a compile, weights or an accelerator."""

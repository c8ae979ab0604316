"""From files to batches: tokenized once, packed, shuffled by Grain and prefetched."""

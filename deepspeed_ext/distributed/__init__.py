"""Agreement between ranks, the few collectives that we make ourselves, and the arithmetic of shards."""

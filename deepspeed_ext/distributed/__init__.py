"""The few collectives that the package makes itself, notes between ranks, and the arithmetic of shards."""

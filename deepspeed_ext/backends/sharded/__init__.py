"""The backend for ZeRO stage 3, where a rank stores only its shard of each weight."""

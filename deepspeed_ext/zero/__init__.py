"""What the backends of all ZeRO stages share."""

"""All that the package wraps in DeepSpeed, Accelerate, PEFT and transformers. ``table.py`` lists it."""

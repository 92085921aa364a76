"""The wrappers around DeepSpeed, torch, Accelerate, PEFT and transformers. ``table.py`` lists them."""

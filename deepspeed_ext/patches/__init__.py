"""All that is wrapped in DeepSpeed, Accelerate and PEFT. ``table.py`` lists it."""

"""The public functions. Each finds the engine or the model behind its argument, and hands over."""

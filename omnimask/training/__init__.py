"""Fine-tuning, and the training loop that the recipes also use."""

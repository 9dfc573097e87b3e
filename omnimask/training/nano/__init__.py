"""The data generators and model changes that fine-tuning nano needs at run time."""

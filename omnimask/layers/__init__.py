"""Linear layers, quantization and CUDA graphs."""

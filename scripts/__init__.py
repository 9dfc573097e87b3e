"""The demo, and measurements of speed and quality. Run each as a module from the repository root."""

"""A GGUF's Modelfile."""

"""This package writes the Modelfile with which Ollama runs a GGUF file."""

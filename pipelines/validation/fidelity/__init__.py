"""Whether a file is the source's model, whatever it scores."""

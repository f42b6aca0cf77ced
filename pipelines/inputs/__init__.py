"""Models and texts, from a folder or the Hub."""

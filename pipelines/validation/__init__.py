"""This package runs an artifact on its stock engine, and scores it against the float32 source."""

"""Running an artifact on its stock engine, and scoring it against the float32 source."""

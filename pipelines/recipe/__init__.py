"""What a recipe may say, and reading one."""

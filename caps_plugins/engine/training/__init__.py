"""The training command, its runner and its work directory."""

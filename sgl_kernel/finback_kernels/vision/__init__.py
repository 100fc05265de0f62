"""The ops of the image tower that no other model has."""

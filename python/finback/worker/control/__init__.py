"""A rank's side of what a trainer asks: weight updates, checks of them, and releasing memory."""

"""A rank's part in a hand-over: it packs pages, or fetches them."""

"""The two sides of a hand-over, from a prefill server to a decode server."""

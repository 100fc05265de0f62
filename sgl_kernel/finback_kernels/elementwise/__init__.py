"""Norms and other ops that treat each token alone."""

"""Mixture of experts: the routers, and the experts that one rank holds."""

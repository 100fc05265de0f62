"""Builds a step's positions and slots on the device, and keeps speculation's accounts."""

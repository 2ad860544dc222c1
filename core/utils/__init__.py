"""Plumbing that imports nothing of models or devices."""

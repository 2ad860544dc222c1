"""Engines in processes of their own, for callers that must not wait for a step or slow one down."""

"""Requests in, tokens and text out: the scheduler, the KV cache and stop rules. No device code."""

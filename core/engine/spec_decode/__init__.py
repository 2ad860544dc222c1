"""Speculative decoding: propose draft tokens, and verify them all in one step of the model.

A sample depends only on its logits, seed and position, so the model samples at each draft position
exactly as it would have anyway. Its tokens stand up to and including the first rejection.
"""

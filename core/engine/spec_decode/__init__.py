"""Guessing a sequence's next tokens, and checking all the guesses in one step.

A draw depends only on its logits, seed and position, so the model draws at every guessed position
as it would have anyway. Its tokens stand up to and including the first that was guessed wrong.
"""

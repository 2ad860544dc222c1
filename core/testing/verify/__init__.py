"""`core verify`: whether one real model is right on one device. See docs/verifying.md.

`cases` and `sampling` run the engine, `judges` and `comparison` say whether its logprobs are right,
and `locator` replays the engine's steps on pieces of the graph, to find the op that is not.
"""

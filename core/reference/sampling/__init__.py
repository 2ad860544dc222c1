"""Sampling on a device with static shapes."""

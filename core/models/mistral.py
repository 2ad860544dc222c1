"""Mistral."""

from core.models.decoder import Decoder


class Mistral(Decoder):
    """Has a sliding window in every layer, or in those that `layer_types` names."""

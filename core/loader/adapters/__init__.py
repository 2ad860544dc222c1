"""LoRA adapters as peft saves them: many at once in slots, or one merged into its base model."""

from core.loader.adapters.loader import Adapter, AdapterLoader

__all__ = ["Adapter", "AdapterLoader"]

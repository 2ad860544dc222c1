"""The default parts, for tests that make a worker without a plugin."""

from core.executor.discovery import create_parts
from core.plugin import API_VERSION, Backend, Rank


def default_parts():
    return create_parts(Backend(name="plain", api=API_VERSION), Rank())

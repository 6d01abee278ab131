"""The version of sidmill."""

__version__ = "0.2.0"

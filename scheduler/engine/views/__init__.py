"""Turns the farm into messages. Only `FarmView` is exported, so nothing can be shown without saying to whom."""

from .farm import FarmView

__all__ = ["FarmView"]

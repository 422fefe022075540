"""Samples a whole reply to a case and judges it. The gate and the search of chat-only targets both use it."""

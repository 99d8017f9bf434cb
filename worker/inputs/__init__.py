"""Puts each action's input tree on disk, and keeps what later actions can reuse within one disk budget."""

"""Harmful-meme moderation."""

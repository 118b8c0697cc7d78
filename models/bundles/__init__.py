"""Trained models on disk: manifest, bundle and registry. It imports no other room."""

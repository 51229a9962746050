"""Axolotl's YAML files."""

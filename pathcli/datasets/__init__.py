"""Labelled sets: layouts, crops and augmentation."""

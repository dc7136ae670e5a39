"""Accuracy, speed and memory, beside AIConfigurator. `make bench` runs every part."""

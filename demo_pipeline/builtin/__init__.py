"""A small trained text-to-image model that ships with the package, and the code that trains it."""

from pathlib import Path

MODEL_DIR = Path(__file__).parent / "model"

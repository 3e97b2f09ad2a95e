"""The side features. Each is a folder that is loaded on first use, so deleting the folder deletes the feature."""

from pathlib import Path

FEATURES = [name for name in ("chat", "evidence") if (Path(__file__).with_name(name) / "__init__.py").exists()]

"""The side features. Each is a folder that is loaded on first use, so deleting the folder deletes the feature."""

from pathlib import Path

_SUMMARIES = {
    "chat": "Turn conversations and rollouts into training examples.",
    "evidence": "Say what a finished run generated, trained on and lost.",
}
FEATURES = {name: text for name, text in _SUMMARIES.items() if (Path(__file__).parent / name / "__init__.py").exists()}

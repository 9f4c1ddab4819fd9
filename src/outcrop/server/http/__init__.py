"""HTTP itself: who may call, reading a body, and replying. Nothing here knows of models."""

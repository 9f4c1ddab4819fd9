"""Outcrop runs mixture-of-experts models far larger than the graphics card."""

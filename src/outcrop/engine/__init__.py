"""Tokens in, tokens out: the scheduler and the step runner."""

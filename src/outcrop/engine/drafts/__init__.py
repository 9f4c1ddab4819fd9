"""Speculative decoding: guesses at each answer's next few tokens, which one step then verifies together."""

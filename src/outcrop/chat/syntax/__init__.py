"""The parts that dialects are composed of. Each part both reads its syntax and writes the grammar for it."""

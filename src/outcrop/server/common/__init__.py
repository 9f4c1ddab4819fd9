"""What the three APIs share: the fields of a request that generates, and the way that an answer reaches a client."""

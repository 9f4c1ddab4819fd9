"""From the tokens that the model writes to reasoning, text and calls, and the mask that those tokens obey."""

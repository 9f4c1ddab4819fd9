"""Text in and out: the tokenizer, chat templates, reasoning, tool calls and grammars."""

"""OpenAI's APIs: Chat Completions, Completions, Responses and the list of models."""

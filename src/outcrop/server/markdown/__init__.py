"""Markdown, maths and code colours for the web page.

The libraries are Python's, because pip can install those and no JavaScript. The page sends an answer's text to `route`,
and builds its nodes from the `tree` that a `worker` process makes of it.
"""

"""The stated limits of a schema or grammar. Past them, llguidance would take too long or overflow its stack."""

import re
from collections import Counter

from outcrop.chat import schemas
from outcrop.chat.conversation import Json

MAX_CHARACTERS = 1 << 20
MAX_NESTING = 100  # This counts the levels of a schema's JSON, or the brackets around one place in a grammar.
MAX_CHAIN = 1000  # This counts the levels that references to other rules or definitions could pass through.
MAX_PROPERTIES = 2000  # This is for one object.

# Strings, comments and regular expressions are matched only so that what they hold is not taken for syntax.
GRAMMAR_TOKENS = re.compile(
    r"""(?mx)
      "(?:[^"\\\n]|\\.)*+" | (?:\#|//).* | /(?:[^/\\\n]|\\.)++/
    | ^[ \t]*+[?!]?(?P<rule>[\w-]++)(?:\[[^]\n]*+\]|::_)?[ \t]*+:(?::=)?
    | (?P<open>[(\[{]) | (?P<close>[)\]}]) | (?P<repeat>(?<=[?*+}])[ \t]*+[?*+]) | (?P<name>[\w-]++)
    """
)
CHARACTER_CLASS = re.compile(r'("(?:[^"\\\n]|\\.)*+")|\[(?:[^]\\\n]|\\.)*+\]')


def _too_long(text: str) -> str:
    return f"it has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}"


def _too_deep(chain: int) -> str | None:
    return f"its rules or references could nest over {MAX_CHAIN:,} levels deep" if chain > MAX_CHAIN else None


def grammar_problem(source: str) -> str | None:
    """A chain of rules passes each at most once, and a rule that names no other can only be its last."""
    if len(source) > MAX_CHARACTERS:
        return _too_long(source)
    if "::=" in source:  # In GBNF, square brackets hold characters, and not rules.
        source = CHARACTER_CLASS.sub(lambda found: found[1] or '""', source)
    depths = Counter[str]()  # This has how deep in each rule a name stands.
    rule = ""
    nesting = 0
    stacked_repeats = 0
    for found in GRAMMAR_TOKENS.finditer(source):
        match found.lastgroup:
            case "rule":
                rule = found["rule"]
            case "open":
                nesting += 1
                if nesting > MAX_NESTING:
                    return f"its brackets nest over {MAX_NESTING} levels deep"
            case "close":
                nesting = max(nesting - 1, 0)
            case "repeat":
                stacked_repeats += 1
            case "name":
                depths[rule] = max(depths[rule], nesting + 1)
    return _too_deep(depths.total() + stacked_repeats)


def schema_problem(schema: Json, text: str) -> str | None:
    """A chain of references passes each target at most once, and then goes as deep as that target's own references."""
    if len(text) > MAX_CHARACTERS:
        return _too_long(text)
    references = set[str]()
    reference_depths: dict[int, int] = {}  # For each container, by its id, this has how deep in it a `$ref` stands.

    def measure(node: object, level: int) -> int:
        if not isinstance(node, dict | list | tuple):
            return 0
        if level > MAX_NESTING:
            raise ValueError(f"it nests over {MAX_NESTING} levels deep")
        children = node.values() if isinstance(node, dict) else node
        deepest = max((measure(child, level + 1) for child in children), default=0)
        depth = deepest + 1 if deepest else 0
        if isinstance(node, dict):
            if len(schemas.properties(node)) > MAX_PROPERTIES:
                raise ValueError(f"one of its objects has over {MAX_PROPERTIES:,} properties")
            if isinstance(node.get("$ref"), str):
                references.add(node["$ref"])
                depth = max(depth, 1)
        reference_depths[id(node)] = depth
        return depth

    try:
        whole = measure(schema, 1)
    except ValueError as error:
        return str(error)
    targets = (schemas.resolve(reference, schema) for reference in references)
    # A target that is named by an anchor or an id is not looked up, and counts as deep as the whole schema.
    return _too_deep(sum(reference_depths.get(id(target), whole) for target in targets))

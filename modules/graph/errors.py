"""The expected ways for a capture to end without a graph."""


class Uncapturable(Exception):
    """The call needs live Python, such as another pack's patch. The message says which."""


class KeepsState(Uncapturable):
    """The call leaves something behind, such as a cache, so the next one's key will differ too."""

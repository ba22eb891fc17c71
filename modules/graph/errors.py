"""The one expected way for a capture to end without a graph."""


class Uncapturable(Exception):
    """The call needs live Python, such as another pack's patch. The message says which."""

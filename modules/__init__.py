"""The compile-and-cache layer. Imports go one way: host -> runtime -> engines -> graph."""

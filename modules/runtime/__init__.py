"""Routes module calls through captured programs: dispatch, the first-use check and engine choice."""

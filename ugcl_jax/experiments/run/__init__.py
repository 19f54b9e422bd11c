"""One run: the task loop, its scores and its folder."""

"""Turns any torch training loop into the engines' events, from its optimizers' steps and its DataLoaders alone.

`hooks` hears of those, `watcher` decides when a run begins and ends, `follower` cuts the run into batches and steps,
and `run` holds the engines.
"""

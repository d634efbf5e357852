"""``lightning-gpu-tools tune``: measures settings, each in a fresh process of the user's own script.

`search` decides what to run, `runner` starts and ends each trial, and `report` and `edits` say what to change. `trial`
and `lightning` are what runs inside a trial. The others import no torch.
"""

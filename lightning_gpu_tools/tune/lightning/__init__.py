"""A trial of a script that trains with a Trainer."""

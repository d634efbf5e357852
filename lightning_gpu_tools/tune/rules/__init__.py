"""What to try, and what a trial shows. Plain values in and out."""

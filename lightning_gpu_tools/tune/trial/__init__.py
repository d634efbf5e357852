"""What runs inside a trial. That process is thrown away, so this patches classes, and puts nothing back."""

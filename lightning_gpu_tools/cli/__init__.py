"""The command ``lightning-gpu-tools``. Only a subcommand that needs torch imports it, and only when it runs."""

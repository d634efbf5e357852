"""Pure rules and arithmetic: readings in, figures and findings out. No torch and no clock."""

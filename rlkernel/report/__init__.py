"""Views of a run for people: the terminal, wandb and the HTML report."""

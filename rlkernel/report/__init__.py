"""Views of a run for people: the terminal and wandb."""

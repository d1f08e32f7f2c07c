"""One self-contained HTML page about runs and evaluations. Python gathers the figures, and static/ draws them."""

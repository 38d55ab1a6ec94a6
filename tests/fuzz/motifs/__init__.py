"""What graphs are made of. Each family has `MOTIFS` with their weights, and its `SHARE` beside the other families."""

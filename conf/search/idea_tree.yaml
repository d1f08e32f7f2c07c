name: idea_tree

name: refine

"""What the commands need besides the papers' ideas: options, lists, text rules, files, processes and scoring models."""

"""What a person reads after a run or an evaluation: a table, a page to listen to, its figures, and a spreadsheet."""

"""`report.html`: one page that shows what happened in a run or a sweep."""

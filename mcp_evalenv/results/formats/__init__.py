"""A run's report as a file for another tool: a browser, a pull request, a CI server or a spreadsheet."""

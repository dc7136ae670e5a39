"""Questions asked of tables and estimators. Results are data; plots, chapters and commands show them."""

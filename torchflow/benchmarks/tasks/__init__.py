"""One module per topic. Each `Task` in it goes by the name of its variable."""

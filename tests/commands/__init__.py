"""The frameworks' own commands, each in a new environment. They run under ``make test-frameworks`` alone."""

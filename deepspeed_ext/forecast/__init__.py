"""Works out a run's memory, traffic and checkpoint sizes from shapes alone, by the backends' own rules."""

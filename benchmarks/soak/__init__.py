"""Long runs of random use and faults, each checked against what must hold."""

"""From output events to a result of bounded size, and to text for a model. Nothing here does I/O."""

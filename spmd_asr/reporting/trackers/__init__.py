"""Where metrics and predictions go while a run trains."""

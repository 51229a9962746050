"""Other tools' interfaces, translated into covey's."""

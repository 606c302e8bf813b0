"""Reports as words, panels and pages."""

"""One session's logic, as straight-line code that awaits the stages."""

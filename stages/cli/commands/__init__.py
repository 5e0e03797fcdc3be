"""One module for each command, with its `OPTIONS`, its `command` function and its printer."""

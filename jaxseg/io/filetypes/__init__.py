"""One module for each type of file. `io.formats` chooses among them."""

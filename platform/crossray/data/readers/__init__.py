"""One reader for each input format. `format_detection.create_read_plan` chooses among them."""

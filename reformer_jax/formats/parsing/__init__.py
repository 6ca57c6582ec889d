"""What every reader is made of: text, JSON, arrays, ids, and the report of what is wrong."""

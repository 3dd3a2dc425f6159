"""What workers program against."""

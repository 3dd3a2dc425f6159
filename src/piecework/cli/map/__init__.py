"""`piecework map`: from a user's file to jobs, and from their results to a file that a later run can continue."""

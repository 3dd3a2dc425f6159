"""What every part agrees on: instructions, records, amounts, keys and the forms they take on the wire."""

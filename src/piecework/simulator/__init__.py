"""`piecework simulate`: what each cheat gains or loses, on the real engine and the real batch engine."""

"""What every side needs from its own machine: the home folder, atomic files and a loop on a thread."""

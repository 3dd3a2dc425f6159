from piecework.cli import main

main()

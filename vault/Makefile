PYTHON ?= ../.venv/bin/python
OUTPUT ?= ../src/piecework/solana/vault.sbpf

.PHONY: program
program:
	$(PYTHON) build.py "$(OUTPUT)"

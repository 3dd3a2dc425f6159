"""`piecework vault`."""

from cyclopts import App

from piecework.cli.vault.deploy import deploy
from piecework.cli.vault.moves import deposit, escape, relay, withdraw
from piecework.cli.vault.status import status

app = App(name="vault", help="Move real tokens in and out of a market that a vault on Solana backs.")
for command in (deploy, status, deposit, withdraw, relay, escape):
    app.command(command)

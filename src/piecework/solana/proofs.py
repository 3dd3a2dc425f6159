"""Finding a holder's proof in whatever has survived, and keeping it."""

from collections.abc import Sequence
from pathlib import Path

from piecework.solana.documents import dump_proof, load_leaves, load_proof
from piecework.solana.errors import BadLeaves, VaultError
from piecework.solana.files import RootFiles, vault_folder
from piecework.solana.peers import Peers
from piecework.solana.tree import EMPTY_DIGEST, Proof, Root
from piecework.solana.vault import Vault


class Proofs:
    """Finds one owner's proofs in `sources`: files, folders, and the URLs of servers and witnesses. None is trusted."""

    def __init__(self, vault: Vault, owner: str, peers: Peers, sources: Sequence[str]) -> None:
        self._vault = vault
        self._owner = owner
        self._peers = peers
        self._sources = list(dict.fromkeys([str(vault_folder(vault.address)), *sources]))
        self.files = RootFiles(vault_folder(vault.address, f"holder-{owner}"), "proof")

    async def under(self, root: Root) -> Proof:
        if root.digest == EMPTY_DIGEST:
            return Proof(self._owner, root)
        failures = []
        for source in self._sources:
            try:
                proof = await self._from(source, root)
            except (VaultError, OSError) as error:
                failures.append(str(error))
                continue
            if not self.files.path(root.digest).exists() or source != self._sources[0]:
                self.files.put(root, dump_proof(proof))
            return proof
        tried = "".join(f"\n  {failure}" for failure in failures)
        raise BadLeaves(
            f"found no copy of the leaves {root.digest.hex()}:{tried}\n"
            "Any witness, server or holder may have one. Name its URL, file or folder with --leaves."
        )

    async def refresh(self) -> None:
        """Get the proofs that the vault may yet ask for, and only then drop the others."""
        final, latest = await self._vault.state(), await self._vault.state(final=False)
        roots = [root for root in (latest.root, latest.pending) if root]
        for root in roots:
            await self.under(root)
        self.files.keep_only([*roots, final.root, final.pending])

    async def _from(self, source: str, root: Root) -> Proof:
        if source.startswith(("http://", "https://")):
            return self._read(source, await self._peers.leaves(source, root), root)
        path, failure = Path(source), BadLeaves(f"{source} has none.")
        for file in sorted(path.rglob(f"*-{root.digest.hex()}.json")) if path.is_dir() else [path]:
            try:
                return self._read(str(file), file.read_bytes(), root)
            except BadLeaves as error:
                failure = error
        raise failure

    def _read(self, source: str, text: bytes, root: Root) -> Proof:
        try:
            found = load_proof(text) if b"piecework-proof-" in text else load_leaves(text).prove(self._owner)
            # A neighbour's proof serves too, if it shows that the owner has no leaf.
            return Proof(self._owner, root, found.leaf, found.path)
        except BadLeaves as error:
            raise BadLeaves(f"{source}: {error}") from None

"""Seals `encrypted_content` with AES-GCM, bound to the tenant and to what it is for."""

import base64
import re
from collections.abc import Iterable, Sequence
from hashlib import sha256
from os import urandom

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from proxy.store.backend import (
    Backend,
    Guard,
    Put,
    Renew,
    Transaction,
)

_PARTITION, _CURRENT = "secrets", "current"
_NEVER = 32_503_680_000_000  # The year 3000.
_HEAD = re.compile(r"rg1\.([0-9a-f]{16})\.")
_NONCE = 12


def _name(key: bytes) -> str:
    return sha256(key).hexdigest()[:16]


class Keyring:
    """The keys that seal and open `encrypted_content`: the operator's own, or one that replicas share in the store."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._ciphers: dict[str, AESGCM] = {}
        self._shared: dict[str, bytes] = {}
        self._shared_current: str | None = None
        self._own: list[str] = []

    def use_secrets(self, secrets: Sequence[str]) -> None:
        """Sets the operator's own secrets, which never go into the store."""
        for name in self._own:
            self._ciphers.pop(name, None)
        keys = [HKDF(SHA256(), 32, None, b"responses-gateway").derive(secret.encode()) for secret in secrets]
        self._own = [_name(key) for key in keys]
        self._ciphers |= {_name(key): AESGCM(key) for key in keys}

    @property
    def current(self) -> str | None:
        """The name of the key that seals, or None while there is none yet."""
        return self._own[0] if self._own else self._shared_current

    def seal(self, tenant: str, purpose: str, plain: bytes) -> str | None:
        """Encrypts `plain` for one tenant and purpose. Returns None while there is no key."""
        if (name := self.current) is None:
            return None
        nonce = urandom(_NONCE)
        sealed = self._ciphers[name].encrypt(nonce, plain, f"{tenant} {purpose}".encode())
        return f"rg1.{name}.{base64.b64encode(nonce + sealed).decode()}"

    def open(self, tenant: str, purpose: str, blob: str) -> bytes | None:
        """Decrypts a blob. Returns None unless a known key sealed it for this tenant and purpose."""
        if not (head := _HEAD.match(blob)) or head[1] not in self._ciphers:
            return None
        try:
            sealed = base64.b64decode(blob[head.end() :])
            return self._ciphers[head[1]].decrypt(sealed[:_NONCE], sealed[_NONCE:], f"{tenant} {purpose}".encode())
        except (InvalidTag, ValueError):
            return None

    async def fetch_keys(self, blobs: Iterable[str]) -> None:
        """Fetches the secrets that these blobs name, and that this replica has not seen."""
        if names := {head[1] for blob in blobs if (head := _HEAD.match(blob))} - self._ciphers.keys():
            for row in await self._backend.read([(_PARTITION, name) for name in names]):
                if row:
                    self._remember(row.data)

    def _remember(self, key: bytes) -> str:
        name = _name(key)
        self._shared[name], self._ciphers[name] = key, AESGCM(key)
        return name

    async def sync(self) -> None:
        """Agrees with the other replicas on a secret, and writes back any that the store has lost."""
        names = list(self._shared)
        current, *rows = await self._backend.read([(_PARTITION, name) for name in (_CURRENT, *names)])
        for name in (name for name, row in zip(names, rows, strict=True) if row is None):
            await self._backend.apply(
                _PARTITION, Transaction([Put(name, data=self._shared[name]), Renew(name, _NEVER)])
            )
        if current:
            self._shared_current = self._remember(current.data)
        elif not self._own:
            key = self._shared[self._shared_current] if self._shared_current else AESGCM.generate_key(256)
            name = _name(key)
            writes = [Put(_CURRENT, data=key), Renew(_CURRENT, _NEVER), Put(name, data=key), Renew(name, _NEVER)]
            await self._backend.apply(_PARTITION, Transaction(writes, [Guard(_CURRENT, None)]))
            await self.sync()

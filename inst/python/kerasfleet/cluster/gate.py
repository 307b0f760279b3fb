"""How two workers prove that they belong to one job, before either reads a message."""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import socket
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from kerasfleet.r_protocol.errors import TrainerError

_NONCE, _RANK, _PROOF = 16, 4, 32


def job_key(env: Mapping[str, str], folder: str, job: str) -> bytes:
    """From KERASFLEET_SECRET, or else from a file in `folder` that only this user can read."""
    secret = os.fsencode(env.get("KERASFLEET_SECRET", "")) or _users_secret(Path(folder))
    return hmac.digest(secret, job.encode(), "sha256")


def _users_secret(folder: Path) -> bytes:
    path = folder / "cluster-secret"
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:
                file.write(secrets.token_hex(32).encode())
                os.fsync(file.fileno())
                with contextlib.suppress(FileExistsError):  # Another worker was first.
                    os.link(file.name, path)
        return path.read_bytes()
    except OSError as error:
        raise TrainerError(
            f"Cannot keep the cluster's secret in {path}: {error.strerror}.",
            "Set the environment variable KERASFLEET_SECRET, to the same text on all workers.",
        ) from None


def admit(sock: socket.socket, key: bytes, patient: Callable[[], bool]) -> int:
    """The listener's half. Returns the caller's rank, or raises OSError."""
    nonce = secrets.token_bytes(_NONCE)
    sock.sendall(nonce)
    claim = _read(sock, _RANK + _NONCE, patient)
    _check(_read(sock, _PROOF, patient), _proof(key, b"caller", nonce, claim))
    sock.sendall(_proof(key, b"listener", nonce, claim))
    return int.from_bytes(claim[:_RANK], "big")


def enter(sock: socket.socket, key: bytes, rank: int, patient: Callable[[], bool]) -> None:
    """The caller's half. Raises PermissionError if the two keys differ."""
    nonce = _read(sock, _NONCE, patient)
    claim = rank.to_bytes(_RANK, "big") + secrets.token_bytes(_NONCE)
    sock.sendall(claim + _proof(key, b"caller", nonce, claim))
    try:
        _check(_read(sock, _PROOF, patient), _proof(key, b"listener", nonce, claim))
    except ConnectionError:
        raise PermissionError from None


def _proof(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256")


def _check(given: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise PermissionError


def _read(sock: socket.socket, size: int, patient: Callable[[], bool]) -> bytes:
    sock.settimeout(0.1)
    data = b""
    while len(data) < size:
        if not patient():
            raise TimeoutError
        with contextlib.suppress(TimeoutError):
            if not (part := sock.recv(size - len(data))):
                raise ConnectionError
            data += part
    return data

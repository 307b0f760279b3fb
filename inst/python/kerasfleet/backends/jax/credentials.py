"""The certificates with which JAX's coordinator and its clients know each other: mutual TLS.

Every worker derives the same authority from the job's key, and signs a certificate of its own with
it. So no private key crosses the network.
"""

from __future__ import annotations

import datetime
import hmac
import importlib.util
import inspect
import ipaddress
import os
import tempfile
from typing import Any

import jax

from kerasfleet.r_protocol.errors import TemporaryFolderError, TrainerError

_ARGUMENTS = ("mtls_ca_file", "mtls_cert_file", "mtls_key_file")
_VALIDITY = datetime.timedelta(days=3650)  # either way, since the workers' clocks may differ


def credentials_for(key: bytes, host: str, folder: str) -> tuple[tuple[str, str], ...]:
    """Arguments for jax.distributed.initialize(), whose coordinator is at `host`.

    There are none if this JAX has no mutual TLS.
    """
    if not set(_ARGUMENTS) <= set(inspect.signature(jax.distributed.initialize).parameters):
        return ()
    if importlib.util.find_spec("cryptography") is None:
        raise TrainerError(
            "A cluster on this version of JAX needs the Python package cryptography, to make its "
            "certificates.",
            'Install it, or call `reticulate::py_require("cryptography")` first.',
        )
    try:
        paths = [_private_file(folder, text) for text in _certificates(key, host)]
    except OSError as error:
        raise TemporaryFolderError(
            f"Cannot write the cluster's certificates: {error.strerror}.",
            "Free some space, or point the environment variable TMPDIR at a larger disk.",
        ) from None
    return tuple(zip(_ARGUMENTS, paths, strict=True))


def _private_file(folder: str, text: bytes) -> str:
    descriptor, path = tempfile.mkstemp(".pem", dir=folder or os.devnull)
    with open(descriptor, "wb") as file:
        file.write(text)
    return path


def _certificates(key: bytes, host: str) -> tuple[bytes, bytes, bytes]:
    """The authority's certificate, this worker's, and its private key."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    secret = int.from_bytes(hmac.digest(key, b"authority", "sha256")[:31], "big")
    authority = ec.derive_private_key(secret, ec.SECP256R1())
    own = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.timezone.utc)

    def signed(name: str, holder: Any, *extensions: Any) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=kerasfleet authority"),
            subject_name=x509.Name.from_rfc4514_string(f"CN=kerasfleet {name}"),
            public_key=holder.public_key(),
            serial_number=x509.random_serial_number(),
        )
        builder = builder.not_valid_before(now - _VALIDITY).not_valid_after(now + _VALIDITY)
        for extension in extensions:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        certificate = builder.sign(authority, hashes.SHA256())
        return bytes(certificate.public_bytes(serialization.Encoding.PEM))

    try:
        name: Any = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    return (
        signed("authority", authority, x509.BasicConstraints(ca=True, path_length=0)),
        signed("worker", own, x509.SubjectAlternativeName([name])),
        own.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        ),
    )

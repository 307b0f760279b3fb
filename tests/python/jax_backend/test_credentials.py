"""The certificates for JAX's mutual TLS, tried with gRPC, which JAX's coordinator uses."""

import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import jax
import pytest

from kerasfleet.backends.jax.credentials import credentials_for


@pytest.fixture
def files_for(monkeypatch, tmp_path):
    def initialize(mtls_cert_file=None, mtls_key_file=None, mtls_ca_file=None):
        """As in JAX 0.12."""

    def files(key, host):
        paths = {name: Path(path) for name, path in credentials_for(key, host, str(tmp_path))}
        assert {stat.S_IMODE(path.stat().st_mode) for path in paths.values()} == {0o600}
        return [paths[f"mtls_{name}_file"].read_bytes() for name in ("ca", "key", "cert")]

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    return files


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_only_a_worker_with_the_jobs_key_reaches_the_coordinator(files_for, host):
    authority, key, certificate = files_for(b"the job's", host)
    echo = {"echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("test", echo)]
    )
    secured = grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)
    port = server.add_secure_port("127.0.0.1:0", secured)
    server.start()

    def call(*files):
        direct = [("grpc.enable_http_proxy", 0)]
        with grpc.secure_channel(
            f"{host}:{port}", grpc.ssl_channel_credentials(*files), direct
        ) as c:
            return c.unary_unary("/test/echo")(b"hello", timeout=20)

    try:
        assert call(*files_for(b"the job's", host)) == b"hello"
        for stranger in ([], files_for(b"another job's", host)[1:]):
            with pytest.raises(grpc.RpcError):
                call(authority, *stranger)
    finally:
        server.stop(0).wait(20)


def test_a_jax_without_mutual_tls_is_given_no_arguments_for_it(monkeypatch, tmp_path):
    monkeypatch.setattr(jax.distributed, "initialize", lambda coordinator_address=None: None)
    assert credentials_for(b"key", "localhost", str(tmp_path)) == ()

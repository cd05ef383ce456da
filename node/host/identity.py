"""Who a host is: its certificate, the secret behind its own keys, and where guests find it."""

import hashlib
import secrets
import ssl
from datetime import UTC, datetime
from typing import Literal, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import BaseModel, Field

from node.host import storage
from node.system.home import Home, write_secret
from protocol.base.errors import OperatorError
from protocol.base.schema import Digest, RepoId

_RECORD = "host.json"
_CERTIFICATE = "tls.pem"


class Identity(BaseModel):
    version: Literal[1] = 1
    secret: Digest = Field(repr=False)
    fingerprint: Digest
    bound: tuple[str, int] | None = None
    """Where it last listened."""
    external_host: str | None = None
    addresses: tuple[str, ...] = ()
    """What invitations name."""
    repo: RepoId | None = None
    """Set once the run is launched, like `launched_from`."""
    launched_from: Digest | None = None
    """The digest of the spec as its owner wrote it."""
    tuned_from: Digest | None = None
    """Of `--model`, `--data` and their flags, if the host wrote the spec itself."""
    history_gb: float = 20.0
    """Like the next two, as `node host` was last told."""
    mirror: str | None = None
    peer_port: int | None = None

    @property
    def history_bytes(self) -> int:
        return int(self.history_gb * 10**9)

    @classmethod
    def find(cls, home: Home) -> Self | None:
        return storage.load(cls, home.host / _RECORD)

    @classmethod
    def create(cls, home: Home) -> Self:
        if (home.host / "repos").exists():
            raise OperatorError(
                f"{home.host} holds a run, but has lost its {_RECORD}; restore that from a backup, "
                "or choose another --home"
            )
        key = ec.generate_private_key(ec.SECP256R1())
        certificate, pem = _self_signed(key), serialization.Encoding.PEM
        private = key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        write_secret(home.host / _CERTIFICATE, private + certificate.public_bytes(pem))
        fingerprint = certificate.fingerprint(hashes.SHA256()).hex()
        return cls(secret=secrets.token_hex(32), fingerprint=fingerprint)

    def save(self, home: Home) -> None:
        storage.save(self, home.host / _RECORD)

    def derive(self, purpose: str) -> bytes:
        return hashlib.blake2b(
            purpose.encode(), key=bytes.fromhex(self.secret), digest_size=32
        ).digest()


def server_context(home: Home) -> ssl.SSLContext:
    context, path = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), home.host / _CERTIFICATE
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(path)
    except OSError as error:
        raise OperatorError(
            f"the host's certificate in {path} cannot be read ({error.strerror}), and members "
            "trust no other; restore it from a backup"
        ) from None
    return context


def _self_signed(key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    """Guests know it by its fingerprint alone, so its name and dates mean nothing."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "swarm-node")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(2020, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, tzinfo=UTC),
    )
    return builder.sign(key, hashes.SHA256())

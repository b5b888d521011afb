"""Tenants and API keys from `--api-key`, `--admin-key` and the keys file. Only hashes of the keys are retained."""

import hashlib
import logging
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool

from trunkline.config.toml_loader import read_toml
from trunkline.config.units import parse_size
from trunkline.errors import StartupError
from trunkline.protocol.cache_control import Scope, TenantQuota
from trunkline.server.rate_limits import RateLimiter

logger = logging.getLogger(__name__)

TENANT_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}"
_HASH_PREFIX = "sha256:"
_FLAG_TENANT_PREFIX = "key:"


@dataclass(frozen=True, slots=True)
class Principal:
    tenant: str
    is_admin: bool
    subtenant: str = ""
    rate_limiter: RateLimiter | None = field(default=None, compare=False)
    authenticated_at: float = field(default_factory=time.monotonic, compare=False)
    """The request's start on the monotonic clock. A request that started before an erasure stores nothing."""

    @property
    def scope(self) -> Scope:
        """The scope that the principal may access. Without a subtenant, it includes all of the tenant's subtenants."""
        return Scope(self.tenant, self.subtenant or None)


class ApiKeyRecord(NamedTuple):
    tenant: str
    is_admin: bool
    subtenant_header: str | None = None


def hash_api_key(key: bytes) -> str:
    """Return the SHA-256 hash of `key`. Lookup by hash does not reveal through timing how much of a key is correct."""
    return _HASH_PREFIX + hashlib.sha256(key).hexdigest()


def _parse_percentage(value: object) -> float:
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", str(value))):
        raise ValueError('must be a percentage like "20%"')
    return float(match[1]) / 100


class _TenantEntry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    keys: list[str] = Field(default_factory=list)
    admin: StrictBool = False
    lease_quota: str | int | None = None
    reserved_share: Annotated[float, BeforeValidator(_parse_percentage)] = 0
    subtenant_header: Annotated[str, Field(pattern=r"^[A-Za-z0-9-]+$")] | None = None
    requests_per_minute: Annotated[int, Field(gt=0, strict=True)] | None = None
    tokens_per_minute: Annotated[int, Field(gt=0, strict=True)] | None = None


class _KeysFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tenants: dict[str, _TenantEntry] = Field(min_length=1)


@dataclass
class Tenants:
    key_records: dict[str, ApiKeyRecord] = field(default_factory=dict)
    """Keyed by `hash_api_key`."""
    quotas: dict[str, TenantQuota] = field(default_factory=dict)
    """`reload` updates this object in place, so that a restarted engine receives the current quotas."""
    path: Path | None = None
    file_content: bytes | str = field(default=b"", repr=False, compare=False)
    """The content of the keys file at startup."""
    _rate_limits: dict[str, tuple[int | None, int | None]] = field(default_factory=dict)
    _rate_limiters: dict[str, RateLimiter] = field(default_factory=dict)

    @property
    def requires_key(self) -> bool:
        """If false, the server has a single unnamed tenant with admin rights. Removing every key keeps this true."""
        return bool(self.key_records or self.path)

    @classmethod
    def load(cls, api_keys: Iterable[str] = (), admin_keys: Iterable[str] = (), path: Path | None = None) -> "Tenants":
        tenants = cls(path=path)
        keys = dict.fromkeys(api_keys, False) | dict.fromkeys(admin_keys, True)
        for key, is_admin in keys.items():
            if not key or key != key.strip():
                raise StartupError(
                    "--api-key and --admin-key must not be empty, or have leading or trailing whitespace."
                )
            # The tenant name is logged and stored, so a slow hash protects the key against brute-force search.
            name = (
                _FLAG_TENANT_PREFIX
                + hashlib.pbkdf2_hmac("sha256", key.encode(), b"trunkline tenant", 100_000)[:8].hex()
            )
            # A single key gets admin rights, because there is no other tenant whose statistics need hiding.
            tenants._add_key(
                "--api-key", hash_api_key(key.encode()), ApiKeyRecord(name, is_admin or (len(keys) == 1 and not path))
            )
            tenants.quotas[name] = TenantQuota()
        if path:
            content = tenants.read_file()
            tenants = replace(tenants.parse_file(content), file_content=content)
            if not tenants.key_records:
                raise StartupError(f"{path} lists no keys. Run `trunkline key` to generate one.")
            tenants._update_rate_limiters()
        return tenants

    def read_file(self) -> bytes:
        assert self.path is not None
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise StartupError(f"{self.path} cannot be read: {error.strerror}.") from None

    def parse_file(self, content: bytes) -> "Tenants":
        """Return the tenants of the keys file with this `content`, together with those of the flags."""
        assert self.path is not None
        tenants = Tenants(path=self.path)
        for name, entry in read_toml(self.path, _KeysFile, content).tenants.items():
            tenants._add_entry(f"{self.path}: tenants.{name}", name, entry)
        for key_hash, record in self.key_records.items():
            if record.tenant.startswith(_FLAG_TENANT_PREFIX):
                tenants._add_key("--api-key", key_hash, record)
                tenants.quotas[record.tenant] = TenantQuota()
        return tenants

    def reload(self, parsed: "Tenants") -> None:
        """Take the keys, quotas and limits of `parsed`. Reserved shares are part of the memory plan, so they stay."""
        shares, new_shares = (
            {name: quota.reserved_share for name, quota in quotas.items() if quota.reserved_share}
            for quotas in (self.quotas, parsed.quotas)
        )
        if shares != new_shares:
            logger.warning("A changed reserved_share takes effect only when the server is restarted.")
        self.quotas.clear()
        for name, quota in parsed.quotas.items():
            self.quotas[name] = replace(quota, reserved_share=shares.get(name, 0))
        self.key_records, self._rate_limits = parsed.key_records, parsed._rate_limits
        self._update_rate_limiters()

    def get_rate_limiter(self, tenant: str) -> RateLimiter | None:
        return self._rate_limiters.get(tenant)

    def has_access(self, tenant: str) -> bool:
        """Return whether a request could be authenticated as `tenant` now."""
        if not self.requires_key:
            return not tenant
        return any(record.tenant == tenant for record in self.key_records.values())

    def _update_rate_limiters(self) -> None:
        self._rate_limiters = {name: self._rate_limiters.get(name) or RateLimiter() for name in self._rate_limits}
        for name, limiter in self._rate_limiters.items():
            limiter.set_limits(*self._rate_limits[name])

    def _add_entry(self, location: str, name: str, entry: _TenantEntry) -> None:
        if not re.fullmatch(TENANT_NAME_PATTERN, name):
            raise StartupError(
                f"{location}: a name is valid only if it starts with a letter or digit "
                "and consists of at most 64 letters, digits and characters from _.@-"
            )
        for key_hash in (key.strip().lower() for key in entry.keys):
            if not re.fullmatch(rf"{_HASH_PREFIX}[0-9a-f]{{64}}", key_hash):
                raise StartupError(
                    f"{location}.keys holds hashes such as sha256:9f86..., not plaintext keys. "
                    "Run `trunkline key` to generate a key and its hash."
                )
            self._add_key(f"{location}.keys", key_hash, ApiKeyRecord(name, entry.admin, entry.subtenant_header))
        try:
            quota = None if entry.lease_quota is None else parse_size(entry.lease_quota)
        except StartupError as error:
            raise StartupError(f"{location}.lease_quota: {error}") from None
        self.quotas[name] = TenantQuota(quota, entry.reserved_share)
        if entry.requests_per_minute or entry.tokens_per_minute:
            self._rate_limits[name] = entry.requests_per_minute, entry.tokens_per_minute

    def _add_key(self, location: str, key_hash: str, record: ApiKeyRecord) -> None:
        if self.key_records.setdefault(key_hash, record) != record:
            raise StartupError(f"{location}: one of these keys already belongs to {self.key_records[key_hash].tenant}.")

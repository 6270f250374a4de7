"""Who may call this server. The gRPC and HTTP ports use the same keys, certificates and rules for web pages."""

import asyncio
import ipaddress

from phalanx.net.api_keys import AdminKey, ApiKeys
from phalanx.net.reloading import Certificates, KeyFile
from phalanx.net.web_pages import PageGuard
from phalanx.scheduler.config import ServerConfig


class Access:
    def __init__(self, config: ServerConfig, ip: str) -> None:
        """`ip` is the address that the ports listen on."""
        self.keys = ApiKeys(config.api_key)
        self.admin_key = AdminKey(config.admin_key) if config.admin_key else None
        self.certificates = Certificates(config.tls) if config.tls else None
        origins, hosts = config.allowed_origins, config.allowed_hosts
        self.pages = PageGuard(origins, hosts, config.host, ipaddress.ip_address(ip).is_loopback)
        path = config.watched_key_file
        self._key_file = KeyFile(path, self.keys, config.api_key) if path else None

    async def watch_files(self) -> None:
        await asyncio.gather(*(files.watch() for files in (self._key_file, self.certificates) if files))

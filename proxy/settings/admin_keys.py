"""The rule that an admin key has one owner and no other role."""

from collections.abc import Mapping

from proxy.settings.tenant import TenantSettings


def check_admin_keys(admin_key: str | None, metrics_key: str | None, tenants: Mapping[str, TenantSettings]) -> None:
    """Raises ValueError if an admin key would open more than it was meant to, or to more people."""
    roles = {key: f"an API key of tenant {name}" for name, tenant in tenants.items() for key in tenant.keys}
    roles |= {metrics_key: "--metrics-key"} if metrics_key else {}
    wanted = [(admin_key, "--admin-key")] if admin_key else []
    wanted += [(key, f"an admin key of tenant {name}") for name, tenant in tenants.items() for key in tenant.admin_keys]
    for key, role in wanted:
        if (other := roles.setdefault(key, role)) != role:
            raise ValueError(f"{role} is also {other}; give each its own key")

"""The base class of the nested settings tables."""

from pydantic import BaseModel, ConfigDict


class SettingsSection(BaseModel):
    """Rejects unknown names, so that a misspelt setting is never silently ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

"""The base of every validated group of keyword settings."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from archlab.errors import ArchlabError, brief, unknown

_INT64, _FLOAT32 = 2**63, 2**128  # the least that these cannot hold


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __hash__(self) -> int:
        """pydantic's own cannot take the dicts and lists that record a user's parts."""
        return hash(tuple(value for value in vars(self).values() if not isinstance(value, dict | list)))

    @field_validator("*")
    @classmethod
    def _within_range(cls, value: Any, info: ValidationInfo) -> Any:
        """torch must be able to hold every number but a seed, which is only hashed."""
        limit = _INT64 if isinstance(value, int) and info.field_name != "seed" else _FLOAT32
        if isinstance(value, int | float) and abs(value) >= limit:
            raise ValueError(f"should be less than {limit:.1e}")
        return value

    @classmethod
    def check_names(cls, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name not in cls.model_fields:
                raise unknown("setting", name, cls.model_fields)
            if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
                raise ArchlabError(f"{name}={value!r}: this setting is not a switch")

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, turning any fault into a one-line ArchlabError."""
        cls.check_names(values)
        try:
            return cls(**{k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()})
        except ValidationError as error:
            raise explained(error) from None


def explained(error: ValidationError) -> ArchlabError:
    fault = error.errors()[0]
    reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    where = f"{fault['loc'][0]}={brief(fault['input'])}: " if fault["loc"] else ""
    return ArchlabError(where + reason)

"""What every section of the configuration shares: how its keys and values may be typed."""

from typing import Annotated

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)


def lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def snake_case(value: object) -> object:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


AnyCase = BeforeValidator(lower_case)
OneOrMany = BeforeValidator(_listed, json_schema_input_type=str | list[str])
Strings = Annotated[tuple[str, ...], OneOrMany]
DeviceName = Annotated[str, AnyCase]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    @model_validator(mode="before")
    @classmethod
    def _keys_as_people_type_them(cls, data: object) -> object:
        """`Idle-Timeout` is `idle_timeout`, and a key with nothing after it is unset."""
        if not isinstance(data, dict):
            return data
        section = {}
        for typed, value in data.items():
            key = str(typed).lower().replace("-", "_")
            if key in section:
                raise ValueError(f"`{key}` is given twice")
            if value is not None or key not in cls.model_fields:
                section[key] = value
        return section

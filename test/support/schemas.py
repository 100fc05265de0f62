"""Schemas as Pydantic writes them, and as Zod 4 (`toJSONSchema`) and Zod 3 (`zod-to-json-schema`) wrote them."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field, create_model

ZOD = json.loads((pathlib.Path(__file__).parents[1] / "data/schemas/zod.json").read_text())


class Size(enum.StrEnum):
    SMALL = "s"
    MEDIUM = "m"


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: list[str] = []


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
VALUES = {
    "record": dict[str, int],
    "enum_keys": dict[Size, int],
    "literal_keys": dict[Literal["a", "b"], int],
    "pattern_keys": dict[Annotated[str, Field(pattern="^[a-z]+$")], int],
    "long_keys": dict[Annotated[str, Field(min_length=2, max_length=4)], int],
    "uuid_keys": dict[uuid.UUID, int],
    "date_keys": dict[datetime.date, int],
    "sized_record": Annotated[dict[str, int], Field(min_length=1, max_length=2)],
    "enum": Annotated[Size, Field(description="Its size")],
    "optional": int | None,
    "anything": Any,
    "tagged": Pet,
    "trees": list[Tree],
    "tuple": tuple[int, str],
    "set": set[str],
    "enum_set": set[Size],
    "bounded": Annotated[float, Field(gt=0, le=1, multiple_of=0.25)],
    "decimal": decimal.Decimal,
    "money": pydantic.condecimal(max_digits=5, decimal_places=2),
    "datetime": datetime.datetime,
    "time": datetime.time,
    "duration": datetime.timedelta,
    "uuid": pydantic.UUID4,
    "url": pydantic.HttpUrl,
    "path": pathlib.Path,
    "file": pydantic.FilePath,
    "bytes": bytes,
    "base64": pydantic.Base64Bytes,
    "secret": pydantic.SecretStr,
    "json": pydantic.Json[list[int]],
    "address": ipaddress.IPv4Address,
    "any_address": pydantic.IPvAnyAddress,
    "extras": Annotated[int, Field(json_schema_extra={"unit": "m"}, deprecated=True, examples=[1])],
}
MODELS = {name: create_model(name, value=(kind, ...)) for name, kind in VALUES.items()}
MODELS |= {"tree": Tree, "union": pydantic.RootModel[Pet], "mapping": pydantic.RootModel[dict[str, int]]}
PYDANTIC = {f"pydantic/{name}": model.model_json_schema() for name, model in MODELS.items()}

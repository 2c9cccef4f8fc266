import msgspec

from engines.constraints.tools import compilable_tools


async def mended(properties):
    parameters = {"type": "object", "properties": properties}
    tools = await compilable_tools([{"function": {"name": "f", "parameters": parameters}}])
    return msgspec.json.decode(tools)[0]["function"]["parameters"]["properties"]


async def test_what_compiles_reaches_the_model_as_it_was_written():
    properties = {
        "pattern": {"type": ["string", "null"], "pattern": "^[a-z0-9_-]{1,64}$", "default": None},
        "b": {"maxItems": 10, "items": {"$ref": "#/properties/pattern"}, "default": {"type": "x"}},
    }
    assert msgspec.json.encode(await mended(properties)) == msgspec.json.encode(properties)


async def test_what_does_not_is_still_told_to_the_model():
    year = {"type": "str", "description": "A year.", "pattern": "[0-9]+", "maxLength": 9999}
    assert await mended({"a": {"items": year}}) == {
        "a": {
            "items": {
                "type": "string",
                "description": 'A year. {"pattern": "[0-9]+", "maxLength": 9999}',
            }
        }
    }

"""Schemas that Zod and Pydantic wrote: random outputs under their grammars must pass an independent validator."""

import json
import random
import time

import jsonschema
import llguidance
import numpy as np
import pytest
import regex

from finback.errors import RequestError
from finback.tokenizer.grammars import read_constraint
from finback.tokenizer.schemas import normalise
from finback.worker.grammars import GrammarBackend
from support.grammars import CONFIG, admits, grammar_of, problem, tools
from support.register import register_cpu_ci, run_tests
from support.schemas import MODELS, PYDANTIC, ZOD

register_cpu_ci(est_time=10)

BYTES = llguidance.LLTokenizer("byte")
SCHEMAS = ZOD | PYDANTIC
UNENFORCEABLE = ["zod3/set", "pydantic/set"]  # no grammar keeps free strings apart
ENFORCED = [name for name in SCHEMAS if name not in UNENFORCEABLE]
# As Zod 4.1 and Pydantic 2.12 wrote them.
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}
TREE = {"name": "a", "children": [{"name": "b", "children": [{"name": "c", "children": []}]}]}


@pytest.fixture(scope="module")
def grammars():
    return GrammarBackend(CONFIG)


def matcher_of(schema):
    matcher = llguidance.LLMatcher(BYTES, read_constraint({"json_schema": schema}).encode(), log_level=0)
    assert not matcher.get_error()
    return matcher


def draw(matcher, rng):
    """A random output, which favours closing what is open more and more. `None` if it does not end."""
    output = bytearray()
    while not matcher.is_accepting():
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = [byte for byte in np.flatnonzero(bits[:256]).tolist() if byte not in b" \t\r\n"]
        if not allowed or len(output) > 1500:
            return None
        closers = [byte for byte in allowed if byte in b'"]},@.py']
        output.append(rng.choice(closers if closers and rng.random() < 0.15 + len(output) / 300 else allowed))
        assert matcher.consume_token(output[-1])
    return json.loads(output)


def validator(schema):
    """With patterns that know Unicode's properties."""

    def pattern(_, wanted, value, __):
        if isinstance(value, str) and not regex.search(wanted, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {wanted}")

    kind = jsonschema.validators.validator_for(schema)
    return jsonschema.validators.extend(kind, {"pattern": pattern})(schema)


def test_every_output_meets_the_schema_as_it_was_written():
    rng = random.Random(0)
    for name in ENFORCED:
        matcher = matcher_of(SCHEMAS[name])
        if "openapi" not in name:  # a dialect that the validator lacks
            outputs = [value for _ in range(6) if (value := draw(matcher.deep_copy(), rng)) is not None]
            assert outputs, name
            assert [
                (name, error.message) for value in outputs for error in validator(SCHEMAS[name]).iter_errors(value)
            ] == []


@pytest.mark.parametrize("name", ["tagged", "union", "uuid", "uuid_keys", "date_keys", "base64", "any_address"])
def test_pydantic_reads_what_its_validators_alone_would_check(name):
    rng, matcher = random.Random(0), matcher_of(PYDANTIC[f"pydantic/{name}"])
    outputs = [value for _ in range(8) if (value := draw(matcher.deep_copy(), rng)) is not None]
    assert outputs
    for value in outputs:
        MODELS[name].model_validate_json(json.dumps(value))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (ZOD["zod4/record"], [{"env": {"A b": "c"}}], [{"env": {"A": 1}}]),
        (ZOD["zod4/partial_record"], [{"sizes": {"m": 1}}], [{"sizes": {"x": 1}}]),
        (ZOD["zod3/long_keys"], [{"ids": {"ab": True, "abcd": False}}], [{"ids": {"a": True}}]),
        (ZOD["zod4/hostname"], [{"value": "a.example"}], [{"value": "a." * 127 + "a"}]),
        (ZOD["zod4/float32"], [{"value": -1.5}], [{"value": 10**39}]),
        (ZOD["zod4-openapi-3.0/optional"], [{"b": None, "c": True}], [{"a": None, "b": 1, "c": True}]),
        (ZOD["zod4-openapi-3.0/numbers"], [{"count": 1, "share": 1, "step": 1}], [{"count": 0, "share": 1, "step": 1}]),
        (PYDANTIC["pydantic/enum_set"], [{"value": []}, {"value": ["s", "m"]}], [{"value": ["s", "s"]}]),
        (PYDANTIC["pydantic/date_keys"], [{"value": {"2024-02-29": 1}}], [{"value": {"2100-02-29": 1}}]),
        (PYDANTIC["pydantic/union"], [{"kind": "dog", "tricks": ["sit"]}], [{}, {"kind": "cow"}]),
        ({"type": "string", "format": "email", "pattern": EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a!@c.de"]),
        ({"type": "string", "pattern": r"^(?=.*[A-Z)])(?=.*\d)\w{4,}$"}, ["abC1"], ["abc1", "abCD", "C1"]),
        (DECIMAL, [1.5], ["."]),
        ({"properties": {"format": {"const": {"$ref": "#", "nullable": True}}}}, [], [{"format": None}]),
    ],
)
def test_what_is_meant_is_still_admitted(grammars, schema, good, bad):
    grammar = grammar_of({"json_schema": schema})
    assert [value for value in good + bad if admits(grammars, grammar, json.dumps(value))] == good


@pytest.mark.parametrize(
    "schema",
    [
        *(SCHEMAS[name] for name in UNENFORCEABLE),
        {"type": "string", "pattern": "^(?=a)b|c$"},
        {"type": "string", "pattern": "^(?!a).*$", "format": "email"},
        {"type": "object", "propertyNames": {"pattern": "^a", "maxLength": 3}},
        {"oneOf": [{"type": "object", "properties": {"a": {"const": value}}} for value in (1, 1.0)]},
        {"type": "object", "propertyNames": {"format": []}, "oneOf": 5},
    ],
)
def test_nothing_is_loosened_to_make_it_compile(grammars, schema):
    assert problem(grammars, grammar_of({"json_schema": schema}))


def call(arguments):
    parameters = "".join(
        f'<｜DSML｜ parameter name="{name}" string="false">{json.dumps(value)}</｜DSML｜ parameter>\n'
        for name, value in arguments.items()
    )
    return f'<｜DSML｜ calls>\n<｜DSML｜ invoke name="shell">\n{parameters}</｜DSML｜ invoke>\n</｜DSML｜ calls>'


def forced(schema):
    return grammar_of({"tools": tools(schema, strict=True), "tool_choice": "required"})


def test_every_schema_serves_as_a_strict_tool(grammars):
    assert {name: text for name in ENFORCED if (text := problem(grammars, forced(SCHEMAS[name])))} == {}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        *((SCHEMAS[name], [TREE], [TREE | {"children": [{}]}, {}]) for name in SCHEMAS if name.endswith("/tree")),
        (ZOD["zod3/forest"], [{"first": TREE, "rest": [TREE]}], [{"first": TREE, "rest": [{"first": TREE}]}]),
        (ZOD["zod4/union"], [{"kind": "a", "a": ""}, {"kind": "b", "b": 1}], [{"kind": "a", "b": 1}]),
        (ZOD["zod3/intersection"], [{"a": "", "b": 1}], [{"a": ""}, {"a": 1, "b": 1}]),
        (PYDANTIC["pydantic/union"], [{"kind": "cat"}], [{}]),
        (PYDANTIC["pydantic/mapping"], [{}, {"x": 1, "y": 2}], [{"x": "1"}]),
        ({"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{}]),
        ({"anyOf": [{"properties": {}}, {"required": ["a"]}], "x-label": 1}, [{}, {"a": 1}], [{"b": 1}]),
    ],
)
def test_a_call_meets_the_top_of_its_schema(grammars, schema, good, bad):
    assert [value for value in good + bad if admits(grammars, forced(schema), call(value))] == good


@pytest.mark.parametrize("schema", [{"$ref": "#"}, {"anyOf": [{"$ref": "#"}]}, {"minProperties": 1}, {"type": "array"}])
def test_a_top_that_cannot_be_enforced_is_refused(schema):
    with pytest.raises(RequestError, match=r"^tools: "):
        forced(schema)


def test_references_cannot_multiply_the_work():
    uses = {f"p{number}": {"propertyNames": {"$ref": "#/$defs/names"}} for number in range(10_000)}
    schema, start = {"properties": uses, "$defs": {"names": {"enum": list(uses)}}}, time.process_time()
    assert normalise(schema) is schema and time.process_time() - start < 5


if __name__ == "__main__":
    run_tests(__file__)
